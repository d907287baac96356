"""Drafting: the sources of guessed tokens, and the planner that decides how many to guess."""

from foredraft.drafters.drafter import Drafter
from foredraft.drafters.generation import Generation
from foredraft.drafters.lookup import LookupSource, PredictionSource
from foredraft.drafters.model import ModelSource, SelfSource
from foredraft.drafters.planner import MAX_AUTO_ROWS
from foredraft.drafters.source import DraftSource
from foredraft.drafters.target import TargetState
from foredraft.drafters.user import UserDrafter, UserSource
from foredraft.drafters.vocabulary import SameVocabulary, TranslatedVocabulary

__all__ = [
    "MAX_AUTO_ROWS",
    "DraftSource",
    "Drafter",
    "Generation",
    "LookupSource",
    "ModelSource",
    "PredictionSource",
    "SameVocabulary",
    "SelfSource",
    "TargetState",
    "TranslatedVocabulary",
    "UserDrafter",
    "UserSource",
]
