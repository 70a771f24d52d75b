"""Finds the groups of nodes that one kernel could run, and builds graphs that run them so.

The compiled graph is never changed. A schedule is a twin of it, for one size of input.
"""

from sparsify.fusing.averages import propose_averages
from sparsify.fusing.excitations import propose_excitations
from sparsify.fusing.finishes import propose_finishes
from sparsify.fusing.proposal import Proposal
from sparsify.fusing.stacks import propose_stacks
from sparsify.runtime.module import CompiledModule

PROPOSERS = (propose_finishes, propose_stacks, propose_excitations, propose_averages)


def propose(part: CompiledModule) -> list[Proposal]:
    """From the graph's structure alone, so that a loaded graph gives the same ones."""
    proposals = (proposal for proposer in PROPOSERS for proposal in proposer(part))
    return list({proposal.nodes: proposal for proposal in proposals if proposal.is_closed}.values())
