"""The flags of `lmcache server` and `lmcache coordinator`."""

from kvloom.config.lmcache import convert, keys
from kvloom.config.lmcache.rules import maps, part, refused, table, unneeded, unsupported

COORDINATOR = "coordinator "  # before its flags' names, as some mean other things than the server's

_EVICTS_AS_NEEDED = unneeded("entries are evicted one at a time, as room is needed")
_ANNOUNCES = keys.VARIABLES["LMCACHE_COORDINATOR_EVENT_REPORTING"]
_NO_KAFKA = unsupported("the directory is in Redis or Valkey; set 'fleet'")
_NO_OTLP = unsupported("there is no OpenTelemetry; scrape /metrics")
_KEY_FILE = keys.VARIABLES["LMCACHE_API_KEY_FILE"]

SERVER_FLAGS = table(
    {
        "port": maps("listen", convert.socket_of, "the port's socket"),
        "host": unneeded("engines reach the daemon through a socket on its own machine"),
        "http-host http-port": part("http", "beyond loopback it needs a key"),
        "api-key-file http-api-key-file": _KEY_FILE,
        "l1-size-gb": maps("memory", convert.memory),
        "eviction-policy": maps("eviction", convert.policy, "LRU and IsolatedLRU are 'lru', and ARC is 'adaptive'"),
        "chunk-size": maps("chunk_size"),
        "l2-adapter": part("remote", "or 'disk'"),
        "engine-type": maps("blend_clients", convert.engine_type, "true for blend"),
        "instance-id": maps("fleet_name"),
        "coordinator-url": keys.VARIABLES["LMCACHE_COORDINATOR_URL"],
        "p2p-advertise-url": maps("fleet_advertise", convert.advertised, "only with 'fleet'"),
        "p2p-listen-url": maps("fleet_listen", convert.endpoint, "only with 'fleet'"),
        "max-workers max-gpu-workers max-cpu-workers": keys.THREADS,
        "eviction-trigger-watermark eviction-ratio": _EVICTS_AS_NEEDED,
        "hash-algorithm": keys.ONE_HASH,
        "l1-use-lazy l1-init-size-gb l1-align-bytes": keys.ALL_AT_START,
        "l1-use-hugepages": keys.HUGE_PAGES,
        "l1-read-ttl-seconds l1-write-ttl-seconds session-ttl-seconds worker-reap-timeout-seconds "
        "worker-registration-grace-seconds": unneeded("a client's leases end with its connection"),
        "l2-store-policy l2-prefetch-policy l2-prefetch-inflight-watermark l2-prefetch-max-in-flight "
        "periodic-notifier-interval-ms": unneeded("what is stored or loaded stays in RAM until the room is needed"),
        "separate-object-groups": unneeded("each kind of layer always has its own entries"),
        "transport": unneeded("there is one protocol"),
        "supported-transfer-mode": unneeded("the daemon serves every mode, and a client chooses with 'transfer'"),
        "isolated-ipc shm-name": keys.NO_SHARED_IPC,
        "kv-load-policy": unneeded("a hit is loaded if that is faster than computing it, or with 'always_load'"),
        "enable-segmented-prefix": unneeded("with blending, the chunks after a gap are always reused"),
        "enable-dedup-content": unneeded("equal text is always indexed once"),
        "coordinator-advertise-ip": keys.VARIABLES["LMCACHE_COORDINATOR_ADVERTISE_IP"],
        "coordinator-heartbeat-interval coordinator-event-reporting coordinator-event-flush-interval "
        "coordinator-l2-event-reporting coordinator-l2-event-flush-interval": _ANNOUNCES,
        "coordinator-blend-timeout coordinator-blend-match-concurrency p2p-lookup-timeout p2p-load-timeout": unneeded(
            "a silent peer is passed by, and a request waits no longer than its 'timeout'"
        ),
        "prometheus-port": unneeded("/metrics is on the port of 'http'"),
        "disable-observability disable-metrics disable-grpc-metrics disable-logging metrics-sample-rate "
        "event-bus-queue-size": unneeded("metrics are plain counters, and `--http off` stops serving them"),
        "enable-blend-reorder": unsupported("a passage is reused in any order, and none is suggested"),
        "p2p-transfer-engine": unsupported("peers use TCP"),
        "coordinator-event-transport coordinator-kafka-bootstrap-servers coordinator-kafka-topic "
        "coordinator-kafka-delivery-timeout": _NO_KAFKA,
        "enable-tracing otlp-endpoint": _NO_OTLP,
        "trace-level trace-output enable-token-trace kv-event-log-size lookup-hash-log-dir lookup-hash-log-max-files "
        "lookup-hash-log-rotation-interval lookup-hash-log-rotation-max-size enable-extra-logging "
        "extra-logging-interval enable-gc-monitor gc-monitor-min-pause-ms gc-monitor-top-objects": unsupported(
            "nothing is recorded; see `kvloom status` and `kvloom explain`"
        ),
        "l1-mlock l1-devdax-path l1-devdax-offset-gb": unsupported("the first tier is ordinary RAM"),
        "gds-l1-path gds-l1-use-direct-io gds-l1-backend": keys.NO_GDS,
        "grpc-server-workers grpc-server-mode null-block-id": unsupported(keys.KEYS["py_enable_gc"].text),
        "runtime-plugin-locations runtime-plugin-config server-module run-script-api-enabled "
        "script-allowed-imports": keys.NO_PLUGINS,
        "l1-manager": refused("there is one first tier, in RAM; give its size as --memory"),
    },
    "--",
)

COORDINATOR_FLAGS = table(
    {
        "host port": part("http", "beyond loopback it needs a key"),
        "api-key-file http-api-key-file": _KEY_FILE,
        "enable-blend-lookup": unneeded("it is always served, for the daemons that have 'fleet_blend'"),
        "chunk-size": unneeded("each daemon announces its own"),
        "hash-algorithm": keys.ONE_HASH,
        "instance-timeout health-check-interval": unneeded("a silent node is unlisted after the 'ttl' of 'fleet'"),
        "eviction-check-interval eviction-ratio trigger-watermark": unneeded("each daemon evicts for itself"),
        "checkpoint-path checkpoint-interval metadata-path": unneeded(
            "a coordinator keeps nothing; a daemon keeps its pins and quotas in 'state'"
        ),
        "timeout-keep-alive disable-metrics extra-config": keys.KEYS["py_enable_gc"],
        "event-transport kafka-bootstrap-servers kafka-topic kafka-group-id": _NO_KAFKA,
        "otlp-endpoint": _NO_OTLP,
    },
    f"{COORDINATOR}--",
)

# These take no value, and each has a form with "no-".
SWITCHES = {"--l1-use-lazy", "--l1-use-hugepages", "--l1-mlock", "--gds-l1-use-direct-io", "--isolated-ipc"}
SWITCHES |= {"--separate-object-groups", "--run-script-api-enabled"}
SWITCHES |= {name for name in SERVER_FLAGS | COORDINATOR_FLAGS if "--enable-" in name or "--disable-" in name}
SWITCHES |= {name for name in SERVER_FLAGS if name.endswith("-event-reporting")}
REPEATED = ("--l2-adapter", "--api-key-file", "--http-api-key-file")
