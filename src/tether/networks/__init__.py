"""Encoders, memory, distributions, the actor and the critics. The other layers use only the names here."""

from tether.networks.acting import Acting
from tether.networks.actor import Actor
from tether.networks.controller import Controller, EpsilonExplorer, Explorer
from tether.networks.critics import ReplayCritic, StateCritic
from tether.networks.distribution import Distribution
from tether.networks.encoders import Convolutions, CustomEncoder, Encoder
from tether.networks.layered import Layered
from tether.networks.layers import Dense, Recurrent, ShapesOnly, Stack
from tether.networks.network import NETWORKS, Network
from tether.networks.normaliser import Normaliser, Span
from tether.networks.policy import Policy, weights_digest
from tether.networks.torso import History, sequence_length
