"""Every option name that LMCache has, and the rule that says what kvloom does with it.

To support another name, add a row here. The tables in docs/reference/lmcache.md are generated from these, and
tests/config/lmcache/test_tables.py prints the new text when the two differ.
"""

from kvloom.config.lmcache import values
from kvloom.config.lmcache.rules import (
    build_table,
    checked_by,
    container,
    maps_to,
    not_needed,
    part_of,
    protective,
    refused,
    unsupported,
)

VARIABLE_PREFIX = "LMCACHE_"
CONNECTOR_PREFIX = "lmcache."
MP_PREFIX = "lmcache.mp."  # keys of the multi-process connector
EXTRA_PREFIX = "extra_config."
COORDINATOR_PREFIX = "coordinator "  # a flag such as --port means one thing to the server and another to a coordinator

# Texts and rules that several rows share.
_USE_KV_ROLE = "use kv_role and kvloom's own proxy, with one daemon, a 'fleet' or a 'remote' between the engines"
_NO_FETCHING = "settings are never fetched; put them in a file"
_FIXED_HASH = not_needed("keys are always SHA-256, and equal in every process")
_OWN_THREAD_POOLS = not_needed("the daemon sizes its own thread pools")
_HUGE_PAGES = not_needed("huge pages are used wherever Linux has them")
_ALLOCATED_AT_START = not_needed("all of 'memory' is taken in the background at the start")
_OWN_FILE_IO = not_needed("kvloom chooses how to read and write its files")
_IN_BACKGROUND = not_needed("lookups and loads always run in the background")
_NO_SHARED_IPC = not_needed("memory is shared through the socket, with no IPC namespace or /dev/shm")
_NO_SUCH_PART = not_needed("it tunes a part that kvloom does not have")
_NO_PLUGINS = unsupported("a tier can be added as a 'kvloom.tiers' entry point, and no other code is loaded")
_NO_GDS = unsupported("there is no GPUDirect Storage; give the directory as 'disk'")
_NO_NUMA = unsupported("the arena is spread over all NUMA nodes; numactl can keep the daemon to some")
_NO_RDMA = unsupported("there is no NIXL, Mooncake or Maru store; use 'disk', 'remote' or 'fleet'")
_NO_KAFKA = unsupported("the directory is in Redis or Valkey; set 'fleet'")
_NO_OTLP = unsupported("there is no OpenTelemetry; scrape /metrics")
_NO_SUCH_STORE = refused("use Redis, Valkey, an object store, a shared directory or 'fleet'")

# Keys of LMCache's config file. Each is also a variable (LMCACHE_CHUNK_SIZE) and a connector key (lmcache.chunk_size).
FILE_KEYS = build_table(
    {
        "chunk_size": maps_to("chunk_size"),
        "max_local_cpu_size": maps_to("memory", values.convert_memory_per_rank, "the daemon's total, not each rank's"),
        "local_cpu": checked_by(values.check_local_cpu, "RAM is always the first tier, also when this is false"),
        "local_disk": part_of("disk", "with commas between several directories"),
        "max_local_disk_size": part_of("disk_size", "0 turns the disk off"),
        "remote_url": part_of("remote"),
        "remote_serde": protective(checked_by(values.check_serde, "records stay plain unless you set 'codec'")),
        "save_decode_cache": protective(maps_to("save_generated")),
        "save_unfull_chunk": maps_to("tail"),
        "cache_policy": maps_to(
            "eviction", values.convert_eviction_policy, "LRU is 'lru', and the others are 'adaptive'"
        ),
        "use_layerwise": part_of("layerwise", "unless blending is on, which does not need it"),
        "enable_blending": maps_to("blend"),
        "blend_special_str": maps_to("blend_separator"),
        "blend_recompute_ratios blend_recompute_ratio": maps_to(
            "blend_ratio", values.convert_blend_ratio, "the first of a list"
        ),
        "blend_check_layers": maps_to("blend_check_layer", values.take_first, "only the selector 'deviation' reads it"),
        "lookup_timeout_ms": maps_to("timeout", values.convert_milliseconds),
        "blocking_timeout_secs": maps_to("timeout", text="unless lookup_timeout_ms is given", is_fallback=True),
        "mp_host mp_port": part_of("address", "the port's socket"),
        "lmcache_instance_id": maps_to("fleet_name"),
        "extra_config": protective(container("each of its keys is read on its own")),
        "pre_caching_hash_algorithm": _FIXED_HASH,
        "enable_async_loading": _IN_BACKGROUND,
        "enable_sparse": not_needed("blending always uses the exact mask"),
        "blend_min_tokens blend_thresholds": not_needed("a blend runs if it costs less than the prefill"),
        "min_retrieve_tokens": not_needed("a hit is loaded if that is measured to be faster than computing it"),
        "reserve_local_cpu_size": not_needed("a 'memory' that is more than is free is refused"),
        "local_cpu_use_hugepages": _HUGE_PAGES,
        "local_disk_path_sharding": not_needed("every prompt is spread over all directories"),
        "enable_kv_events": not_needed("vLLM's --kv-events-config turns the events on"),
        "local_device use_experimental pipelined_backend error_handling blend_add_special_in_precomp": not_needed(
            "LMCache itself no longer reads it"
        ),
        "max_local_cache_size": unsupported("LMCache itself no longer reads it; give 'memory'"),
        "py_enable_gc use_gpu_connector_v3 lookup_server_worker_ids enable_scheduler_bypass_lookup": _NO_SUCH_PART,
        "enable_lazy_memory_allocator lazy_memory_*": unsupported(_ALLOCATED_AT_START.text),
        "priority_limit": protective(
            checked_by(values.refuse_priority_limit, "an error, even if 0; use kvloom.skip_save")
        ),
        "numa_mode": _NO_NUMA,
        "store_location": protective(unsupported("every tier is written, so it is an error beside any other tier")),
        "retrieve_locations": unsupported("every tier is read; leave out those that you do not want"),
        "internal_api_server_enabled internal_api_server_host internal_api_server_port_start "
        "internal_api_server_include_index_list internal_api_server_socket_path_prefix": unsupported(
            "an engine's processes serve no HTTP; set 'http' for the daemon's API"
        ),
        "enable_controller controller_pull_url controller_reply_url controller_url lmcache_worker_*": unsupported(
            "steer a daemon through its 'http', and find prompts with `kvloom coordinator`"
        ),
        "enable_p2p p2p_host p2p_init_ports p2p_lookup_ports transfer_channel lookup_url distributed_url": unsupported(
            "daemons load from each other once they have 'fleet'"
        ),
        "enable_pd enable_xpyd": refused(_USE_KV_ROLE),
        "pd_* enable_nixl nixl_role nixl_peer_* nixl_proxy_* nixl_receiver_* nixl_enable_gc": unsupported(_USE_KV_ROLE),
        "gds_path gds_path_sharding gds_buffer_size gds_backend use_gds weka_path cufile_buffer_size": _NO_GDS,
        "nixl_backends nixl_buffer_size nixl_buffer_device maru_path maru_pool_size": _NO_RDMA,
        "enable_chunk_statistics chunk_statistics_*": unsupported("`kvloom simulate` estimates reuse from a trace"),
        "storage_plugins remote_storage_plugins runtime_plugin_locations plugin_locations external_backends "
        "external_lookup_client script_allowed_imports run_script_api_enabled": _NO_PLUGINS,
        "remote_config_url": protective(refused(_NO_FETCHING)),
        "app_id": unsupported(_NO_FETCHING),
        "enable_hidden_state_cache max_hidden_state_cpu_size hidden_state_layers hidden_states_retrieve_mode": (
            unsupported("only KV and recurrent state are cached")
        ),
        "audit_actual_remote_url hit_miss_ratio": unsupported("it is for testing LMCache"),
    }
)

# Keys inside `extra_config`.
EXTRA_CONFIG_KEYS = build_table(
    {
        "s3_region s3_enable_s3express": part_of("remote", "of S3"),
        "disable_tls aws_access_key_id aws_secret_access_key": protective(part_of("remote", "of S3")),
        "valkey_mode request_timeout": part_of("remote", "of Redis or Valkey"),
        "valkey_username valkey_password valkey_database valkey_enable_ttl valkey_ttl_sec tls_enable username "
        "password": protective(part_of("remote", "of Redis or Valkey")),
        "azure_account_url azure_account_key azure_sas_token": protective(part_of("remote", "of Azure")),
        "azure_connection_string": protective(refused("give azure_account_url and azure_account_key")),
        "enable_sparse": FILE_KEYS["enable_sparse"],
        "use_odirect": _OWN_FILE_IO,
        "disk_io_threads s3_num_io_threads valkey_num_workers resp_num_threads": _OWN_THREAD_POOLS,
        "s3_prefer_http2 connection_timeout": not_needed("the store's client sets up its own connections"),
        "save_chunk_meta": not_needed("every record has its header"),
        "save_only_first_rank first_rank_max_local_cpu_size": not_needed("KV that ranks have in common is stored once"),
        "force_store_wait lookup_backoff_time": _IN_BACKGROUND,
        "enable_cache_usage_details_in_response": not_needed("every reply has the counts"),
        "histogram_bucket_*": unsupported("the metrics' buckets are fixed"),
        "gpu_to_numa_mapping": _NO_NUMA,
        "local_hostname metadata_server master_server_address protocol device_name global_segment_size "
        "local_buffer_size transfer_timeout enable_nixl_storage nixl_*": _NO_RDMA,
    },
    prefix=EXTRA_PREFIX,
)

# Environment variables that are not also keys of the file.
VARIABLES = build_table(
    {
        "CONFIG_FILE": protective(container("the file is read, unless another of LMCache's is given")),
        "API_KEY HTTP_API_KEY": protective(maps_to("http_key")),
        "API_KEY_FILE HTTP_API_KEY_FILE": protective(maps_to("http_key", values.read_api_key, "the file's first key")),
        "MP_TRANSFER_MODE": maps_to("transfer", values.convert_transfer_mode, "lmcache_driven is 'server'"),
        "COORDINATOR_URL": maps_to(
            "fleet", values.convert_coordinator_url, "if it is a URL of Redis or Valkey; else a note"
        ),
        "RESP_USERNAME RESP_PASSWORD": protective(part_of("remote", "of Redis or Valkey")),
        "RESP_HOST RESP_PORT": unsupported("write the host and port in the URL"),
        "COORDINATOR_ADVERTISE_IP": not_needed("'fleet_advertise' is worked out, or can be set"),
        "COORDINATOR_HEARTBEAT_INTERVAL COORDINATOR_EVENT_REPORTING COORDINATOR_EVENT_FLUSH_INTERVAL": not_needed(
            "a daemon with 'fleet' always announces what it holds"
        ),
        "MQ_TIMEOUT": not_needed("a call that takes longer than 'timeout' is a miss"),
        "TRACK_USAGE USAGE_TRACK_*": not_needed("kvloom sends no telemetry"),
        "LOG_LEVEL DISABLE_BANNER": not_needed("in an engine, kvloom logs at the engine's level"),
        "FORCE_SKIP_SAVE": protective(refused("unset it, and give vLLM the kv_role kv_consumer, which stores nothing")),
    },
    prefix=VARIABLE_PREFIX,
)

# Keys of vLLM's `kv_connector_extra_config` that are not also keys of the file.
CONNECTOR_KEYS = build_table(
    {
        "host port server_urls": part_of("address", "the port's socket"),
        "autostart autostart.server_args": part_of("listen", "the engine starts a daemon there, with those flags"),
        "save_decode_cache": FILE_KEYS["save_decode_cache"],
        "mp_transfer_mode": VARIABLES["LMCACHE_MP_TRANSFER_MODE"],
        "mq_timeout": VARIABLES["LMCACHE_MQ_TIMEOUT"],
        "heartbeat_interval autostart.wait_timeout": not_needed("a client reconnects whenever the daemon is there"),
        "eager_prefetch nonblocking_lookup_status": _IN_BACKGROUND,
        "isolated_ipc use_vmm_api": _NO_SHARED_IPC,
        "lazy_offload lazy_offload_*": unsupported("KV is stored as soon as it is computed, in the background"),
        "transfer_intermediate_tensors": FILE_KEYS["hidden_state_layers"],
    },
    prefix=MP_PREFIX,
) | build_table(
    {
        "lmcache.max_tokens_per_load": unsupported("a hit is loaded whole, in the background"),
        "use_native lmcache_rpc_port": _NO_SUCH_PART,
        "discard_partial_chunks": not_needed("only whole chunks are stored, unless 'tail' is on"),
        "skip_last_n_tokens": protective(refused("send kvloom.max_offload_tokens to store only a prompt's start")),
    }
)

# Flags of `lmcache server`.
SERVER_FLAGS = build_table(
    {
        "port": maps_to("listen", values.socket_for_port, "the port's socket"),
        "host": not_needed("engines reach the daemon through a socket on its own machine"),
        "http-host http-port": part_of("http", "beyond loopback it needs a key"),
        "api-key-file http-api-key-file": VARIABLES["LMCACHE_API_KEY_FILE"],
        "l1-size-gb": maps_to("memory", values.convert_memory),
        "eviction-policy": maps_to(
            "eviction", values.convert_eviction_policy, "LRU and IsolatedLRU are 'lru', and ARC is 'adaptive'"
        ),
        "chunk-size": maps_to("chunk_size"),
        "l2-adapter": part_of("remote", "or 'disk'"),
        "engine-type": maps_to("blend_clients", values.convert_engine_type, "true for blend"),
        "instance-id": maps_to("fleet_name"),
        "coordinator-url": VARIABLES["LMCACHE_COORDINATOR_URL"],
        "p2p-advertise-url": maps_to("fleet_advertise", values.convert_advertised_url, "only with 'fleet'"),
        "p2p-listen-url": maps_to("fleet_listen", values.strip_scheme, "only with 'fleet'"),
        "max-workers max-gpu-workers max-cpu-workers": _OWN_THREAD_POOLS,
        "eviction-trigger-watermark eviction-ratio": not_needed("entries are evicted one at a time, as room is needed"),
        "hash-algorithm": _FIXED_HASH,
        "l1-use-lazy l1-init-size-gb l1-align-bytes": _ALLOCATED_AT_START,
        "l1-use-hugepages": _HUGE_PAGES,
        "l1-read-ttl-seconds l1-write-ttl-seconds session-ttl-seconds worker-reap-timeout-seconds "
        "worker-registration-grace-seconds": not_needed("a client's leases end with its connection"),
        "l2-store-policy l2-prefetch-policy l2-prefetch-inflight-watermark l2-prefetch-max-in-flight "
        "periodic-notifier-interval-ms": not_needed("what is stored or loaded stays in RAM until the room is needed"),
        "separate-object-groups": not_needed("each kind of layer always has its own entries"),
        "transport": not_needed("there is one protocol"),
        "supported-transfer-mode": not_needed("the daemon serves every mode, and a client chooses with 'transfer'"),
        "isolated-ipc shm-name": _NO_SHARED_IPC,
        "kv-load-policy": not_needed("a hit is loaded if that is faster than computing it, or with 'always_load'"),
        "enable-segmented-prefix": not_needed("with blending, the chunks after a gap are always reused"),
        "enable-dedup-content": not_needed("equal text is always indexed once"),
        "coordinator-advertise-ip": VARIABLES["LMCACHE_COORDINATOR_ADVERTISE_IP"],
        "coordinator-heartbeat-interval coordinator-event-reporting coordinator-event-flush-interval "
        "coordinator-l2-event-reporting coordinator-l2-event-flush-interval": VARIABLES[
            "LMCACHE_COORDINATOR_EVENT_REPORTING"
        ],
        "coordinator-blend-timeout coordinator-blend-match-concurrency p2p-lookup-timeout p2p-load-timeout": not_needed(
            "a silent peer is passed by, and a request waits no longer than its 'timeout'"
        ),
        "prometheus-port": not_needed("/metrics is on the port of 'http'"),
        "disable-observability disable-metrics disable-grpc-metrics disable-logging metrics-sample-rate "
        "event-bus-queue-size": not_needed("metrics are plain counters, and `--http off` stops serving them"),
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
        "gds-l1-path gds-l1-use-direct-io gds-l1-backend": _NO_GDS,
        "grpc-server-workers grpc-server-mode null-block-id": unsupported(_NO_SUCH_PART.text),
        "runtime-plugin-locations runtime-plugin-config server-module run-script-api-enabled "
        "script-allowed-imports": _NO_PLUGINS,
        "l1-manager": refused("there is one first tier, in RAM; give its size as --memory"),
    },
    prefix="--",
)

# Flags of `lmcache coordinator`.
COORDINATOR_FLAGS = build_table(
    {
        "host port": part_of("http", "beyond loopback it needs a key"),
        "api-key-file http-api-key-file": VARIABLES["LMCACHE_API_KEY_FILE"],
        "enable-blend-lookup": not_needed("it is always served, for the daemons that have 'fleet_blend'"),
        "chunk-size": not_needed("each daemon announces its own"),
        "hash-algorithm": _FIXED_HASH,
        "instance-timeout health-check-interval": not_needed("a silent node is unlisted after the 'ttl' of 'fleet'"),
        "eviction-check-interval eviction-ratio trigger-watermark": not_needed("each daemon evicts for itself"),
        "checkpoint-path checkpoint-interval metadata-path": not_needed(
            "a coordinator keeps nothing; a daemon keeps its pins and quotas in 'state'"
        ),
        "timeout-keep-alive disable-metrics extra-config": _NO_SUCH_PART,
        "event-transport kafka-bootstrap-servers kafka-topic kafka-group-id": _NO_KAFKA,
        "otlp-endpoint": _NO_OTLP,
    },
    prefix=f"{COORDINATOR_PREFIX}--",
)

# Schemes of `remote_url`.
URL_SCHEMES = build_table(
    {
        "redis rediss valkey": part_of("remote", "the same URL"),
        "resp": part_of("remote", "redis://"),
        "redis-cluster": part_of("remote", "redis+cluster://"),
        "redis-sentinel": part_of("remote", "redis+sentinel://, with the master in REDIS_SERVICE_NAME"),
        "fs": part_of("remote", "file://, with the first path of several"),
        "s3": part_of("remote", "s3://BUCKET, with the region or endpoint from the host name"),
        "azure": part_of("remote", "az://"),
        "blackhole": not_needed("it stands for no store"),
        "unix": refused("reach Redis over TCP, as redis://127.0.0.1:6379"),
        "lm": refused("share a `kvloom server` on one machine, or use Redis, Valkey or 'fleet' between several"),
        "mooncakestore infinistore hf3fs eic sagemaker-hyperpod bigtable hfbucket audit mock": _NO_SUCH_STORE,
        "external plugin": refused("add the tier as a 'kvloom.tiers' entry point"),
    }
)

# Values of `type` in the JSON object of an `--l2-adapter`.
L2_ADAPTER_TYPES = build_table(
    {
        "fs fs_native": part_of("disk", "if it is the first and not shared; else file:// in 'remote'"),
        "resp valkey": part_of("remote", "redis://"),
        "s3": URL_SCHEMES["s3"],
        "nixl_store nixl_store_dynamic mooncake_store aerospike bigtable sagemaker-hyperpod hfbucket raw_block dax "
        "mock fault_inject": _NO_SUCH_STORE,
        "plugin native_plugin": URL_SCHEMES["plugin"],
    }
)

# Keys of that JSON object.
L2_ADAPTER_KEYS = build_table(
    {
        "type base_path shared host port startup_nodes cluster_mode request_timeout s3_endpoint s3_region "
        "s3_enable_s3express disable_tls": part_of("remote", "or 'disk'"),
        "database_id key_prefix tls_enable ttl_seconds username password aws_access_key_id "
        "aws_secret_access_key": protective(part_of("remote", "an error with a type that does not have it")),
        "max_capacity_gb": part_of("disk_size", "or a URL's size; for Redis, set the server's maxmemory"),
        "num_workers num_read_workers per_op_workers s3_num_io_threads": _OWN_THREAD_POOLS,
        "relative_tmp_dir use_odirect read_ahead_size read_max_bytes_in_flight": _OWN_FILE_IO,
        "s3_prefer_http2 connection_timeout": EXTRA_CONFIG_KEYS["extra_config.s3_prefer_http2"],
        "persist_enabled": not_needed("records always outlive the daemon, so false is an error"),
        "eviction": not_needed("a tier with a size drops its oldest records"),
        "serde": unsupported("records stay plain unless you set 'codec'; aesgcm is refused, as none is encrypted"),
    }
)

# Every name that can be an option by itself, unlike a URL scheme or a part of an `--l2-adapter`.
OPTION_RULES = FILE_KEYS | EXTRA_CONFIG_KEYS | VARIABLES | CONNECTOR_KEYS | SERVER_FLAGS | COORDINATOR_FLAGS

# Flags that take no value. Each also has a form that starts with "--no-".
BOOLEAN_FLAGS = {
    "--l1-use-lazy",
    "--l1-use-hugepages",
    "--l1-mlock",
    "--gds-l1-use-direct-io",
    "--isolated-ipc",
    "--separate-object-groups",
    "--run-script-api-enabled",
    *(name for name in SERVER_FLAGS | COORDINATOR_FLAGS if "--enable-" in name or "--disable-" in name),
    *(name for name in SERVER_FLAGS if name.endswith("-event-reporting")),
}

# Flags whose values add up when they are repeated. For any other flag, the last value wins.
REPEATABLE_FLAGS = ("--l2-adapter", "--api-key-file", "--http-api-key-file")
