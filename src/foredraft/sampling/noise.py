"""Counter-based random numbers: each is a hash of its seed, purpose and position, so no draw affects another."""

from __future__ import annotations

import hashlib
import secrets
import struct
from dataclasses import dataclass
from enum import IntEnum

from foredraft.core import Array, Distribution
from foredraft.sampling import arrays
from foredraft.sampling.distributions import entry

# SplitMix64's constants, as signed integers: torch has no arithmetic on unsigned ones.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

# With 52 bits, (n + 0.5) / 2**52 is exact in float64 and strictly inside (0, 1).
UNIFORM_BITS = 52


class Purpose(IntEnum):
    """What a random number is for. Each purpose has an independent stream."""

    COUPLING = 0
    PROPOSAL = 1
    ACCEPTANCE = 2
    RESIDUAL = 3


def fresh_seed() -> int:
    return secrets.randbits(64)


@dataclass(frozen=True)
class Noise:
    """All the randomness of one request. `choice` tells apart several completions with one seed."""

    seed: int
    choice: int = 0

    def at(self, position: int) -> RoundNoise:
        """The noise of the round whose first new token has this absolute position."""
        return RoundNoise(self.seed, self.choice, position)


@dataclass(frozen=True)
class RoundNoise:
    """The randomness of one round. `depth` counts from 0 at the round's first new token.

    Per-token noise is keyed by `position + depth`, so a place in the text gets the same noise in whichever round
    reaches it. `chance` and `draw` are keyed by the two separately: a verdict can depend on draws past the tokens that
    it keeps, and a later round that met those draws again would be biased.
    """

    seed: int
    choice: int
    position: int

    def gumbel(self, depth: int, ids: Array) -> Array:
        """Standard Gumbel noise for each token. A token's value does not depend on the other ids."""
        return -arrays.log(-arrays.log(self.uniforms(depth, ids)))

    def uniforms(self, depth: int, ids: Array) -> Array:
        """The uniform draws behind `gumbel`: for token n, output n of a SplitMix64 generator that starts at the key."""
        bits = ids * INCREMENT
        bits += self.coupling_key(depth)
        bits ^= _shifted_right(bits, 30)
        bits *= FIRST_MULTIPLIER
        bits ^= _shifted_right(bits, 27)
        bits *= SECOND_MULTIPLIER
        bits ^= _shifted_right(bits, 31)
        uniforms = arrays.to_float64(_shifted_right(bits, 64 - UNIFORM_BITS))
        uniforms += 0.5
        uniforms *= 2.0**-UNIFORM_BITS
        return uniforms

    def coupling_key(self, depth: int) -> int:
        return self._key(Purpose.COUPLING, self.position + depth, 0)

    def chance(self, probability: float, depth: int) -> bool:
        """True with this probability: never at 0, and always at 1 or more."""
        return self._uniform(Purpose.ACCEPTANCE, depth) < probability

    def draw(self, distribution: Distribution, purpose: Purpose, depth: int) -> int:
        """A token from `distribution`."""
        running = distribution.probs.cumsum(0)
        return entry(distribution, arrays.count_below(running, self._uniform(purpose, depth) * running[-1]))[0]

    def _uniform(self, purpose: Purpose, depth: int) -> float:
        return (self._key(purpose, self.position, depth) % (1 << UNIFORM_BITS) + 0.5) * 2.0**-UNIFORM_BITS

    def _key(self, purpose: Purpose, position: int, depth: int) -> int:
        message = struct.pack("<5Q", self.seed % 2**64, self.choice, purpose, position, depth)
        return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)


def _shifted_right(bits: Array, count: int) -> Array:
    """A shift of signed 64-bit integers that fills with zeros."""
    shifted = bits >> count
    shifted &= (1 << (64 - count)) - 1
    return shifted
