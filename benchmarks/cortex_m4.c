/* Firmware for Arm's MPS2 board with a Cortex-M4, as QEMU emulates it.
 *
 * It reads observations from a file of the host. For each, it prints the status, the timer's ticks, and the action.
 * Before those it prints the ticks of a known number of instructions. */
#include <stdio.h>
#include "policy.h"

#define REGISTER(address) (*(volatile unsigned long *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define TIMER_CONTROL REGISTER(0xE000E010)
#define TIMER_RELOAD REGISTER(0xE000E014)
#define TIMER_VALUE REGISTER(0xE000E018)
#define TIMER_MASK 0xFFFFFFul
#define STACK_TOP 0x20010000

void _start(void);

static void reset(void)
{
    COPROCESSOR_ACCESS |= 0xFul << 20; /* This turns the floating-point unit on. */
    _start();
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))STACK_TOP, reset};

static unsigned long ticks_since(unsigned long start)
{
    return (start - TIMER_VALUE) & TIMER_MASK;
}

int main(void)
{
    static float observation[POLICY_OBSERVATION_SIZE];
#ifdef POLICY_MEMORY_SIZE
    static float memory[POLICY_MEMORY_SIZE];
#endif
    static ACTION_TYPE action[POLICY_ACTION_SIZE];
    FILE *observations = fopen("observations", "rb");
    unsigned long start, rounds = KNOWN_INSTRUCTIONS / 2;

    TIMER_RELOAD = TIMER_MASK;
    TIMER_CONTROL = 5; /* It counts down, on the processor's clock. */
    start = TIMER_VALUE;
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(rounds) : : "cc");
    printf("%lu\n", ticks_since(start));

    while (fread(observation, sizeof observation, 1, observations)) {
        int status, i;
        start = TIMER_VALUE;
#ifdef POLICY_MEMORY_SIZE
        status = policy_act(observation, memory, action);
#else
        status = policy_act(observation, action);
#endif
        printf("%d %lu", status, ticks_since(start));
        for (i = 0; i < POLICY_ACTION_SIZE; i++) printf(" %.9g", (double)action[i]);
        printf("\n");
    }
    return 0;
}
