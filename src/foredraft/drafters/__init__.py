"""Drafting: the sources of guessed tokens, and the planner that decides how many to guess."""

from foredraft.drafters.drafter import Drafter
from foredraft.drafters.generation import Generation
from foredraft.drafters.heads import BlockHeadSource, HeadSource
from foredraft.drafters.lookup import LookupSource, PredictionSource
from foredraft.drafters.model import ModelSource, SelfSource
from foredraft.drafters.planner import MAX_AUTO_ROWS
from foredraft.drafters.recycling import RecyclingSource
from foredraft.drafters.respelling import RespellingSource
from foredraft.drafters.source import DraftSource
from foredraft.drafters.target import TargetState
from foredraft.drafters.user import UserDrafter, UserSource
from foredraft.drafters.vocabulary import ReducedVocabulary, SameVocabulary, TranslatedVocabulary

__all__ = [
    "MAX_AUTO_ROWS",
    "BlockHeadSource",
    "DraftSource",
    "Drafter",
    "Generation",
    "HeadSource",
    "LookupSource",
    "ModelSource",
    "PredictionSource",
    "RecyclingSource",
    "ReducedVocabulary",
    "RespellingSource",
    "SameVocabulary",
    "SelfSource",
    "TargetState",
    "TranslatedVocabulary",
    "UserDrafter",
    "UserSource",
]
