from .algorithms.rules.a2c import A2C as A2C
from .algorithms.rules.actor_critic import ActorCritic as ActorCritic
from .algorithms.rules.npg import NPG as NPG
from .algorithms.rules.ppo import PPO as PPO
from .algorithms.rules.replay_trpo import ReplayTRPO as ReplayTRPO
from .algorithms.rules.sac import SAC as SAC
from .algorithms.rules.trpo import TRPO as TRPO
from .envs.playground import Playground as Playground
from .errors import TetherError as TetherError
from .exporting import export as export
from .exporting.interface import Interface as Interface
from .judging.evaluation import Evaluation as Evaluation
from .judging.verdict import Verdict as Verdict
from .limits.corrections import CPO as CPO
from .limits.corrections import P3O as P3O
from .limits.corrections import PCPO as PCPO
from .limits.limit import Limit as Limit
from .limits.multipliers import PID as PID
from .limits.multipliers import Lagrangian as Lagrangian
from .networks.network import Network as Network
from .networks.policy import Policy as Policy
from .runs.evaluate import evaluate as evaluate
from .runs.observer import Run as Run
from .runs.train import resume as resume
from .runs.train import train as train
from .storage.policy_file import load as load

__version__: str
