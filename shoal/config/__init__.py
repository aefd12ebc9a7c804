"""The settings of the engine, its KV cache, the server and the simulator.

Each field is defined once, and is both a command-line flag and a key in a config file. Those of `EngineConfig` and
`KvCacheConfig` are also keyword arguments of `Engine`.
"""

from shoal.config.engine import EngineConfig
from shoal.config.kv_cache import KvCacheConfig
from shoal.config.server import ServerConfig
from shoal.config.simulation import SimulationConfig

__all__ = ["EngineConfig", "KvCacheConfig", "ServerConfig", "SimulationConfig"]
