"""Nonlinear MPC from do-mpc, for a `Case`. It uses none of Tether's code.

It has the plant's nominal model, its cost and its bounds. It takes each measurement for the state, and each set-point
to stay where it is. Over a dead time, it first predicts the state from its own earlier inputs.
"""

import time
import warnings
from collections import deque
from types import SimpleNamespace

import casadi
import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import do_mpc

# A bound is soft, so that noise cannot make the problem infeasible. Passing it by its back-off costs this much.
_BREACH_COST = 30


def _evaluated(text, values):
    """The texts are this benchmark's own."""
    return eval(text, {"__builtins__": {}}, values)


class MPC:
    def __init__(self, case):
        keywords = case.keywords
        self._states = [*keywords["states"]]
        self._inputs = [*keywords["inputs"]]
        self._observed = keywords["observe"]
        self._given = [name for name in self._observed if name not in (*self._states, *self._inputs)]
        self._delay = round(max(keywords.get("delay", {}).get(name, 0) for name in keywords["inputs"]) / keywords["dt"])
        self.seconds = []

        model = do_mpc.model.Model("continuous")
        for kind, names in (("_x", self._states), ("_u", self._inputs), ("_tvp", self._given)):
            for name in names:
                model.set_variable(kind, name)
        values = keywords["parameters"] | self._symbols(model)
        rates = case.rates(SimpleNamespace(**values), casadi)
        for name in self._states:
            model.set_rhs(name, rates[name])
        model.setup()
        # Setting a model up replaces its symbols.
        values |= self._symbols(model)
        self._mpc = self._controller(case, model, values)

        rates = case.rates(SimpleNamespace(**values), casadi)
        problem = {
            "x": model.x.cat,
            "p": casadi.vertcat(model.u.cat, model.tvp.cat),
            "ode": casadi.vertcat(*map(rates.get, self._states)),
        }
        self._predict = casadi.integrator("predict", "rk", problem, 0, keywords["dt"], {"number_of_finite_elements": 4})

    def _symbols(self, model):
        groups = ((model.x, self._states), (model.u, self._inputs), (model.tvp, self._given))
        return {name: table[name] for table, names in groups for name in names}

    def _controller(self, case, model, values):
        keywords = case.keywords
        mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon = case.horizon
        mpc.settings.t_step = keywords["dt"]
        mpc.settings.store_lagr_multiplier = False
        mpc.settings.supress_ipopt_output()

        still = values | {f"{name}_move": 0 for name in self._inputs}
        cost = _evaluated(case.cost, still)
        mpc.set_objective(lterm=cost, mterm=casadi.substitute(cost, model.u.cat, casadi.SX.zeros(len(self._inputs))))
        zeros = dict.fromkeys(still, 0.0)
        base = _evaluated(case.cost, zeros)
        mpc.set_rterm(
            **{
                name: case.move_weight + _evaluated(case.cost, zeros | {f"{name}_move": 1}) - base
                for name in self._inputs
            }
        )
        for name, bound in case.bounds.items():
            back_off = case.back_offs[name]
            mpc.set_nl_cons(
                name, _evaluated(bound, values) / back_off, ub=-1, soft_constraint=True, penalty_term_cons=_BREACH_COST
            )
        for name, (low, high) in keywords["inputs"].items():
            mpc.bounds["lower", "_u", name] = low
            mpc.bounds["upper", "_u", name] = high
        self._future = mpc.get_tvp_template()
        mpc.set_tvp_fun(lambda _: self._future)
        mpc.setup()
        return mpc

    def reset(self):
        self._earlier = None

    def act(self, observation):
        start = time.perf_counter()
        mpc = self._mpc
        seen = dict(zip(self._observed, np.asarray(observation, float), strict=True))
        state = np.array([seen[name] for name in self._states])
        given = [seen[name] for name in self._given]
        if self._earlier is None:
            position = np.array([seen.get(name, 0.0) for name in self._inputs])
            self._earlier = deque([position] * self._delay, self._delay)
            mpc.reset_history()
            mpc.x0, mpc.u0 = state, position
            mpc.set_initial_guess()
        for inputs in self._earlier:
            state = self._predict(x0=state, p=[*inputs, *given])["xf"].full()
        if given:
            self._future.master = casadi.DM(np.tile(given, mpc.settings.n_horizon + 1))
        action = mpc.make_step(state).ravel()
        self._earlier.append(action)
        self.seconds.append(time.perf_counter() - start)
        return action
