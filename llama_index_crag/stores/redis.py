"""A store for many hosts."""

import math
import os
import time
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from pydantic import PositiveInt

from llama_index_crag.errors import import_extra
from llama_index_crag.runtime.options import Seconds, checked
from llama_index_crag.runtime.secrets import PickledAsNew, describe_error, is_key
from llama_index_crag.stores.base import Clock, Outage, Store

_BAD_URL = (
    "url must look like redis://host:6379/0, rediss://user:password@host or unix:///path, "
    "with any of / ? # in the password percent-encoded."
)
_INCREMENT = """
local old = redis.call('GET', KEYS[1])
if ARGV[3] ~= '' and tonumber(old or '0') + tonumber(ARGV[1]) > tonumber(ARGV[3]) then return false end
local count = redis.call('INCRBY', KEYS[1], ARGV[1])
if not old then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return count
"""
# A cluster lets one command touch only keys of one slot, so this returns the entries to drop and deletes none itself.
_ENLIST = """
local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
redis.call('ZADD', KEYS[1], tonumber(last or '0') + 1, ARGV[1])
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
local dropped = {}
while redis.call('ZCARD', KEYS[1]) > tonumber(ARGV[3]) and #dropped < 8 do
    dropped[#dropped + 1] = redis.call('ZPOPMIN', KEYS[1])[1]
end
return dropped
"""


@checked
class RedisStore(PickledAsNew, Store):
    """A store for many hosts, kept in Redis. It needs the extra `redis`, and connects at first use.

    Args:
        url: The server's address, as `redis://host:6379/0`, `rediss://user:password@host` or `unix:///path`. The
            password defaults to the environment variable `REDIS_PASSWORD`, which an unpickled store reads too.
        max_entries: The most cached results to keep; the oldest goes first. Budgets and breakers do not count.
        prefix: The text that every key starts with, so that applications can share a server.
        timeout: The seconds allowed for connecting, and for each reply.
        clock: A function that gives the time in seconds since the epoch, for tests. Entries expire by the server's.
        cluster: Whether `url` names one node of a Redis Cluster. A cluster behind one address does not need this.
    """

    _pickled = "url", "max_entries", "prefix", "timeout", "clock", "cluster"

    def __init__(
        self,
        url: str,
        max_entries: PositiveInt = 10_000,
        *,
        prefix: str = "crag:",
        timeout: Seconds = 0.5,
        clock: Clock = time.time,
        cluster: bool = False,
    ) -> None:
        self.url, password = _split_off_password(url)
        self.max_entries = max_entries
        self.prefix = prefix
        self.timeout = timeout
        self.clock = clock
        self.cluster = cluster
        self._outage = Outage(clock)
        self._password = password or os.environ.get("REDIS_PASSWORD") or None

        redis = import_extra("redis", "redis")
        self._refused = redis.ResponseError
        client_class = redis.RedisCluster if cluster else redis.Redis
        connect = partial(
            client_class.from_url,
            url,
            password=self._password,
            decode_responses=True,
            encoding_errors="surrogatepass",
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), retries=0),  # A repeated command could count twice.
        )
        self._client = cache(connect)
        if not cluster:  # A cluster's client connects as it is made. This one only checks the URL's options.
            self._client()

    @property
    def address(self) -> object:
        return self.url, self.prefix

    def get(self, key: str) -> str | None:
        value: str | None = self._send("GET", self.prefix + key)
        return value

    def set(self, key: str, value: str, ttl: float, *, evictable: bool = False) -> None:
        key = self.prefix + key
        evictables = self.prefix + "evictable:v1"
        lifetime = _milliseconds(ttl)
        self._send("SET", key, value, "PX", lifetime)
        if not evictable:
            self._send("ZREM", evictables, key)
            return
        for dropped in self._send("EVAL", _ENLIST, 1, evictables, key, lifetime, self.max_entries):
            self._send("DEL", dropped)

    def delete(self, key: str) -> None:
        self._send("DEL", self.prefix + key)

    def add(self, key: str, value: str, ttl: float) -> bool:
        return bool(self._send("SET", self.prefix + key, value, "PX", _milliseconds(ttl), "NX"))

    def increment(self, key: str, amount: int, ttl: float, limit: int | None = None) -> int | None:
        most = "" if limit is None else limit
        count = self._send("EVAL", _INCREMENT, 1, self.prefix + key, amount, _milliseconds(ttl), most)
        return None if count is None or count is False else int(count)

    def close(self) -> None:
        """Close the connections. The next call opens one again."""
        if not self.cluster:
            self._client().connection_pool.disconnect()
        elif self._client.cache_info().currsize:
            self._client().disconnect_connection_pools()

    def __repr__(self) -> str:
        return f"RedisStore({self.url!r})"

    def _send(self, *command: str | int) -> Any:
        self._outage.check()
        try:
            reply = self._client().execute_command(*command)
        except Exception as error:
            why = f"{self!r} cannot be used ({describe_error(error, self._password)})."
            kind = type(error)
        else:
            self._outage.end()
            return reply
        if kind.__name__ == "MovedError":
            why += " It is a node of a cluster: pass cluster=True."
        # An error that Redis answers with is no outage, since a full or read-only server still serves reads.
        raise self._outage.report(why) if issubclass(kind, self._refused) else self._outage.begin(why)


def _split_off_password(url: str) -> tuple[str, str | None]:
    """The URL without its secrets, and its password."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("redis", "rediss", "unix") and parts.port != 0
    except ValueError:
        sound = False
    if not sound or parts.fragment or "@" in parts.path + parts.query:
        raise ValueError(_BAD_URL)
    user = f"{parts.username}@" if parts.username else ""
    host = parts.netloc.rpartition("@")[2]
    options = parse_qsl(parts.query)
    shown = f"{parts.scheme}://{user}{host}{parts.path}"
    if harmless := [(name, value) for name, value in options if not is_key(name, value)]:
        shown += f"?{urlencode(harmless)}"
    return shown, dict(options).get("password") or unquote(parts.password or "") or None


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))
