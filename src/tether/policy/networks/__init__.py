"""Encoders, memory, distributions, the actor and the critics. The other layers use only the names here."""

from tether.policy.networks.actor import Actor
from tether.policy.networks.critics import ReplayCritic, StateCritic
from tether.policy.networks.distribution import Distribution, perturbation_of, standard_uniform
from tether.policy.networks.encoders import Convolutions, CustomEncoder, Encoder
from tether.policy.networks.layered import Layered
from tether.policy.networks.layers import Dense, Recurrent, ShapesOnly, Stack
from tether.policy.networks.network import MAX_HISTORY, NETWORKS, Network, Track
from tether.policy.networks.normaliser import MAX_DEVIATIONS, Normaliser, ObservedRange
from tether.policy.networks.torso import SequenceStart, sequence_length
