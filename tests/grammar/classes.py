"""Ordinary pydantic types, as people write them to describe a reply."""

import dataclasses
import datetime
import enum
import ipaddress
import pathlib
import re
import uuid
from collections import deque
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Priority(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Address(BaseModel):
    street: str
    postcode: str = Field(pattern=r"^\d{5}$", description="Five digits.")


class Person(BaseModel):
    """Someone who is named in the text."""

    name: str = Field(min_length=1, max_length=20, alias="fullName")
    age: int | None = Field(None, ge=0, le=120)
    home: Address = Field(description="Where they live.")
    tags: list[str] = []


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    format: Literal["date", "path"]
    pattern: bool
    example: dict[str, str] = {"format": "path"}


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: int | None


class Tree(BaseModel):
    label: str
    children: list["Tree"] = Field([], description="The subtrees.")


class Link(BaseModel):
    previous: "Link" = Field(None, deprecated=True)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    barks: bool


class Search(BaseModel):
    action: Literal["search"] = "search"
    query: str


class Finish(BaseModel):
    action: Literal["finish"] = "finish"
    answer: str = ""


class Number(BaseModel):
    op: Literal["number"]
    value: int


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Number | Sum", Field(discriminator="op")]] = Field(max_length=2)


class Car(BaseModel):
    way: Literal["road"] = "road"
    wheels: Literal[4] = 4


class Bicycle(BaseModel):
    way: Literal["road"] = "road"
    wheels: Literal[2] = 2


class Boat(BaseModel):
    way: Literal["water"] = "water"


class Point(NamedTuple):
    x: float
    y: float


class Film(TypedDict, total=False):
    title: str
    year: int


@dataclasses.dataclass
class Step:
    explanation: str
    done: bool = False


ENFORCED = {
    "nested classes": Person,
    "fields named as keywords": Closed,
    "a generic class": Page[Address],
    "a recursive class": Tree,
    "a deprecated recursive field": Link,
    "a named tuple": Point,
    "a typed dictionary": Film,
    "a dataclass": Step,
    "an enum": Colour,
    "an integer enum": Priority,
    "a mixed literal": Literal["a", 1, None],
    "a union of plain types": int | str | None,
    "a union of classes": Cat | Dog,
    "a tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "a tagged union with default tags": list[Annotated[Search | Finish, Field(discriminator="action")]],
    "a recursive tagged union": Sum,
    "a nested tagged union": Annotated[
        Annotated[Car | Bicycle, Field(discriminator="wheels")] | Boat, Field(discriminator="way")
    ],
    "a bounded float": Annotated[float, Field(gt=0, le=1)],
    "a multiple": Annotated[int, Field(multiple_of=5, ge=0, lt=1000)],
    "a bounded list": Annotated[list[int], Field(min_length=1, max_length=3)],
    "a tuple": tuple[int, str],
    "a tuple of any length": tuple[int, ...],
    "a deque": deque[int],
    "anything": dict[str, Any],
    "a dictionary": dict[str, list[int]],
    "keys from an enum": dict[Colour, int],
    "keys from a literal": dict[Literal["en", "fr"], Address],
    "keys of bounded length": dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    "dates as keys": dict[datetime.date, int],
    "UUIDs as keys": dict[uuid.UUID, int],
    "a set from an enum": set[Colour],
    "a bounded set from a literal": Annotated[frozenset[Literal[1, 2, 3, 4, 5]], Field(min_length=2)],
    "a date": datetime.date,
    "a time": datetime.time,
    "a moment": pydantic.AwareDatetime,
    "a UUID": uuid.UUID,
    "a UUID of version 4": pydantic.UUID4,
    "a path": pathlib.Path,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "base64 for URLs": pydantic.Base64UrlBytes,
    "a secret": pydantic.SecretStr,
    "an IPv4 address": ipaddress.IPv4Address,
    "an IPv6 address": ipaddress.IPv6Address,
    "any IP address": pydantic.IPvAnyAddress,
    "a look-ahead": Annotated[str, Field(pattern=re.compile(r"^(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{4,8}$"))],
}
LOOSER_THAN_THE_CLASS = {
    "a decimal": Decimal,  # any string
    "a duration": datetime.timedelta,  # any number of years
    "a web address": pydantic.HttpUrl,  # any scheme
    "integer keys": dict[int, str],  # any keys
}
"""Their schemas are enforced, but allow values that pydantic then rejects."""
REFUSED = {
    "a set of strings": (set[str], "uniqueItems"),
    "a set of integers": (set[int], "uniqueItems"),
    "a set from a large enum": (set[Literal["mo", "tu", "we", "th", "fr", "sa", "su"]], "uniqueItems"),
    "a network": (ipaddress.IPv4Network, "ipv4network"),
    "a regular expression": (re.Pattern, "regex"),
}


def adapter(kind):
    """For a class with one field of this type."""
    return pydantic.TypeAdapter(pydantic.create_model("Reply", value=(kind, ...)))
