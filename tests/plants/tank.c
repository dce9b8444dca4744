/* A tank as an FMU, for FMI 2 or with -DFMI3 for FMI 3, with both co-simulation and model exchange.
 *
 * level' = (pump - k * level - draw) / 4, until an overflow at level 3 empties it to 1.
 * At time 5, `fault` makes it fail (1), crash (2), give NaN (3) or end the simulation (4), if k is at least `faulty_k`.
 * Each instance leaks `leak` megabytes.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef FMI3
#include "fmi3Functions.h"
#define F(name) fmi3##name
#else
#include "fmi2Functions.h"
#define F(name) fmi2##name
#endif

enum { LEVEL, RATE, PUMP, DRAW, K, FAULT, FAULTY_K, LEAK, OUTFLOW, TIME, COUNT };

static void *volatile leaked;

static double *instantiate(void)
{
    double *v = calloc(COUNT, sizeof(double));
    v[LEVEL] = v[K] = 1;
    v[PUMP] = 0.5;
    return v;
}

static int fault(double *v)
{
    const int kind = v[TIME] > 5 && v[K] >= v[FAULTY_K] ? (int)v[FAULT] : 0;
    if (kind == 2) abort();
    if (kind == 3) v[LEVEL] = NAN;
    return kind;
}

static int get(double *v, const unsigned references[], size_t count, double values[])
{
    v[OUTFLOW] = v[K] * v[LEVEL];
    v[RATE] = (v[PUMP] - v[OUTFLOW] - v[DRAW]) / 4;
    while (count--) values[count] = v[references[count]];
    return 0;
}

static int set(double *v, const unsigned references[], size_t count, const double values[])
{
    while (count--) v[references[count]] = values[count];
    return 0;
}

static int do_step(double *v, double time, double length)
{
    const double steady = (v[PUMP] - v[DRAW]) / v[K];
    v[LEVEL] = steady + (v[LEVEL] - steady) * exp(-v[K] * length / 4);
    v[TIME] = time + length;
    return fault(v);
}

static int derivative(double *v, double rates[])
{
    const unsigned reference = RATE;
    get(v, &reference, 1, rates);
    return fault(v) == 1 ? 3 : 0;
}

static void overflow(double *v)
{
    if (v[LEVEL] >= 3) v[LEVEL] = 1;
}

F(Status) F(ExitInitializationMode)(void *v)
{
    const size_t size = (size_t)(((double *)v)[LEAK] * 1e6);
    if (size) leaked = memset(malloc(size), 1, size);
    return 0;
}

void F(FreeInstance)(void *v) { free(v); }
F(Status) F(Terminate)(void *v) { return 0; }
F(Status) F(EnterEventMode)(void *v) { return 0; }
F(Status) F(EnterContinuousTimeMode)(void *v) { return 0; }
F(Status) F(SetTime)(void *v, double time) { ((double *)v)[TIME] = time; return 0; }
F(Status) F(SetContinuousStates)(void *v, const double x[], size_t n) { *(double *)v = x[0]; return 0; }
F(Status) F(GetContinuousStates)(void *v, double x[], size_t n) { x[0] = *(double *)v; return 0; }
F(Status) F(GetNominalsOfContinuousStates)(void *v, double x[], size_t n) { x[0] = 1; return 0; }
F(Status) F(GetEventIndicators)(void *v, double z[], size_t n) { z[0] = *(double *)v - 3; return 0; }

F(Status) F(CompletedIntegratorStep)(void *v, F(Boolean) is_final, F(Boolean) *has_event, F(Boolean) *has_ended)
{
    *has_event = 0;
    *has_ended = fault(v) == 4;
    return 0;
}

#ifdef FMI3

void *fmi3InstantiateModelExchange(fmi3String a, fmi3String b, fmi3String c, bool d, bool e, void *f, fmi3LogMessageCallback g)
{
    return instantiate();
}

void *fmi3InstantiateCoSimulation(fmi3String a, fmi3String b, fmi3String c, bool d, bool e, bool f, bool g, const unsigned h[],
                                  size_t i, void *j, fmi3LogMessageCallback k, fmi3IntermediateUpdateCallback l)
{
    return instantiate();
}

fmi3Status fmi3EnterInitializationMode(void *v, bool a, double b, double c, bool d, double e) { return 0; }
fmi3Status fmi3GetFloat64(void *v, const unsigned r[], size_t n, double x[], size_t m) { return get(v, r, n, x); }
fmi3Status fmi3SetFloat64(void *v, const unsigned r[], size_t n, const double x[], size_t m) { return set(v, r, n, x); }
fmi3Status fmi3GetContinuousStateDerivatives(void *v, double x[], size_t n) { return derivative(v, x); }

fmi3Status fmi3DoStep(void *v, double time, double length, bool a, bool *b, bool *has_ended, bool *c, double *d)
{
    const int kind = do_step(v, time, length);
    *has_ended = kind == 4;
    return kind == 1 ? fmi3Error : fmi3OK;
}

fmi3Status fmi3UpdateDiscreteStates(void *v, bool *again, bool *has_ended, bool *a, bool *b, bool *has_next, double *c)
{
    overflow(v);
    *again = *has_ended = *has_next = 0;
    return 0;
}

#else

void *fmi2Instantiate(fmi2String a, fmi2Type b, fmi2String c, fmi2String d, const fmi2CallbackFunctions *e, int f, int g)
{
    return instantiate();
}

fmi2Status fmi2SetupExperiment(void *v, int a, double b, double c, int d, double e) { return 0; }
fmi2Status fmi2EnterInitializationMode(void *v) { return 0; }
fmi2Status fmi2GetReal(void *v, const unsigned r[], size_t n, double x[]) { return get(v, r, n, x); }
fmi2Status fmi2SetReal(void *v, const unsigned r[], size_t n, const double x[]) { return set(v, r, n, x); }
fmi2Status fmi2GetDerivatives(void *v, double x[], size_t n) { return derivative(v, x); }
fmi2Status fmi2GetBooleanStatus(void *v, const fmi2StatusKind kind, int *value) { *value = fault(v) == 4; return 0; }

fmi2Status fmi2DoStep(void *v, double time, double length, int is_final)
{
    const int kind = do_step(v, time, length);
    return kind == 1 || kind == 4 ? fmi2Discard : fmi2OK;
}

fmi2Status fmi2NewDiscreteStates(void *v, fmi2EventInfo *info)
{
    overflow(v);
    memset(info, 0, sizeof *info);
    return 0;
}

#endif
