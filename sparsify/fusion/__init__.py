"""Proposes regions: the groups of nodes that one kernel could run."""

from sparsify.fusion.conv_chains import propose_conv_chains
from sparsify.fusion.conv_epilogues import propose_conv_epilogues
from sparsify.fusion.global_pools import propose_global_pools
from sparsify.fusion.proposal import Proposal
from sparsify.fusion.squeeze_excites import propose_squeeze_excites
from sparsify.runtime.part import TracedPart

PROPOSERS = (
    propose_conv_epilogues,
    propose_conv_chains,
    propose_squeeze_excites,
    propose_global_pools,
)


def propose(part: TracedPart) -> list[Proposal]:
    """From the graph's structure alone, so that a loaded graph gives the same ones."""
    proposals = (proposal for proposer in PROPOSERS for proposal in proposer(part))
    return list({proposal.nodes: proposal for proposal in proposals if proposal.is_closed}.values())
