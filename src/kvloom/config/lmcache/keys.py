"""The keys of LMCache's files, which are also its variables and, after `lmcache.`, keys of its connector."""

from kvloom.config.lmcache import convert
from kvloom.config.lmcache.rules import maps, part, protective, refused, table, unneeded, unsupported

EXTRA = "extra_config."
HAND_OFF = "use kv_role and kvloom's own proxy, with one daemon, a 'fleet' or a 'remote' between the engines"

ONE_HASH = unneeded("keys are always SHA-256, and equal in every process")
THREADS = unneeded("the daemon sizes its own thread pools")
HUGE_PAGES = unneeded("huge pages are used wherever Linux has them")
ALL_AT_START = unneeded("all of 'memory' is taken in the background at the start")
OWN_IO = unneeded("kvloom chooses how to read and write its files")
NO_SHARED_IPC = unneeded("memory is shared through the socket, with no IPC namespace or /dev/shm")
NO_PLUGINS = unsupported("a tier can be added as a 'kvloom.tiers' entry point, and no other code is loaded")
NO_GDS = unsupported("there is no GPUDirect Storage; give the directory as 'disk'")
_NO_NUMA = unsupported("the arena is spread over all NUMA nodes; numactl can keep the daemon to some")
_NO_RDMA = unsupported("there is no NIXL, Mooncake or Maru store; use 'disk', 'remote' or 'fleet'")
_NO_FETCHING = "settings are never fetched; put them in a file"
_IN_BACKGROUND = unneeded("lookups and loads always run in the background")

KEYS = table(
    {
        "chunk_size": maps("chunk_size"),
        "max_local_cpu_size": maps("memory", convert.memory_per_rank, "the daemon's total, not each rank's"),
        "local_cpu": maps("", convert.local_cpu, "RAM is always the first tier, also when this is false"),
        "local_disk": part("disk", "the first directory of several"),
        "max_local_disk_size": part("disk_size", "0 turns the disk off"),
        "remote_url": part("remote"),
        "remote_serde": protective(maps("", convert.serde, "records stay plain unless you set 'codec'")),
        "save_decode_cache": protective(maps("save_generated")),
        "save_unfull_chunk": maps("tail"),
        "cache_policy": maps("eviction", convert.policy, "LRU is 'lru', and the others are 'adaptive'"),
        "use_layerwise": part("layerwise", "unless blending is on, which does not need it"),
        "enable_blending": maps("blend"),
        "blend_special_str": maps("blend_separator"),
        "blend_recompute_ratios blend_recompute_ratio": maps("blend_ratio", convert.ratio, "the first of a list"),
        "blend_check_layers": maps("blend_check_layer", convert.first, "only the selector 'deviation' reads it"),
        "lookup_timeout_ms": maps("timeout", convert.milliseconds),
        "blocking_timeout_secs": maps("timeout", text="unless lookup_timeout_ms is given", yields=True),
        "mp_host mp_port": part("address", "the port's socket"),
        "lmcache_instance_id": maps("fleet_name"),
        "extra_config": protective(part("", "each of its keys is read on its own")),
        "pre_caching_hash_algorithm": ONE_HASH,
        "enable_async_loading": _IN_BACKGROUND,
        "enable_sparse": unneeded("blending always uses the exact mask"),
        "blend_min_tokens blend_thresholds": unneeded("a blend runs if it costs less than the prefill"),
        "min_retrieve_tokens": unneeded("a hit is loaded if that is measured to be faster than computing it"),
        "reserve_local_cpu_size": unneeded("a 'memory' that is more than is free is refused"),
        "local_cpu_use_hugepages": HUGE_PAGES,
        "local_disk_path_sharding": unneeded("all ranks share one directory"),
        "enable_kv_events": unneeded("vLLM's --kv-events-config turns the events on"),
        "local_device use_experimental pipelined_backend error_handling blend_add_special_in_precomp": unneeded(
            "LMCache itself no longer reads it"
        ),
        "max_local_cache_size": unsupported("LMCache itself no longer reads it; give 'memory'"),
        "py_enable_gc use_gpu_connector_v3 lookup_server_worker_ids enable_scheduler_bypass_lookup": unneeded(
            "it tunes a part that kvloom does not have"
        ),
        "enable_lazy_memory_allocator lazy_memory_*": unsupported(ALL_AT_START.text),
        "priority_limit": protective(maps("", convert.priority_limit, "an error, even if 0; use kvloom.skip_save")),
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
        "enable_pd enable_xpyd": refused(HAND_OFF),
        "pd_* enable_nixl nixl_role nixl_peer_* nixl_proxy_* nixl_receiver_* nixl_enable_gc": unsupported(HAND_OFF),
        "gds_path gds_path_sharding gds_buffer_size gds_backend use_gds weka_path cufile_buffer_size": NO_GDS,
        "nixl_backends nixl_buffer_size nixl_buffer_device maru_path maru_pool_size": _NO_RDMA,
        "enable_chunk_statistics chunk_statistics_*": unsupported("`kvloom simulate` estimates reuse from a trace"),
        "storage_plugins remote_storage_plugins runtime_plugin_locations plugin_locations external_backends "
        "external_lookup_client script_allowed_imports run_script_api_enabled": NO_PLUGINS,
        "remote_config_url": protective(refused(_NO_FETCHING)),
        "app_id": unsupported(_NO_FETCHING),
        "enable_hidden_state_cache max_hidden_state_cpu_size hidden_state_layers hidden_states_retrieve_mode": (
            unsupported("only KV and recurrent state are cached")
        ),
        "audit_actual_remote_url hit_miss_ratio": unsupported("it is for testing LMCache"),
    }
)

EXTRA_KEYS = table(
    {
        "s3_region s3_enable_s3express": part("remote", "of S3"),
        "disable_tls aws_access_key_id aws_secret_access_key": protective(part("remote", "of S3")),
        "valkey_mode request_timeout": part("remote", "of Redis or Valkey"),
        "valkey_username valkey_password valkey_database valkey_enable_ttl valkey_ttl_sec tls_enable username "
        "password": protective(part("remote", "of Redis or Valkey")),
        "azure_account_url azure_account_key azure_sas_token": protective(part("remote", "of Azure")),
        "azure_connection_string": protective(refused("give azure_account_url and azure_account_key")),
        "enable_sparse": KEYS["enable_sparse"],
        "use_odirect": OWN_IO,
        "disk_io_threads s3_num_io_threads valkey_num_workers resp_num_threads": THREADS,
        "s3_prefer_http2 connection_timeout": unneeded("the store's client sets up its own connections"),
        "save_chunk_meta": unneeded("every record has its header"),
        "save_only_first_rank first_rank_max_local_cpu_size": unneeded("KV that ranks have in common is stored once"),
        "force_store_wait lookup_backoff_time": _IN_BACKGROUND,
        "enable_cache_usage_details_in_response": unneeded("every reply has the counts"),
        "histogram_bucket_*": unsupported("the metrics' buckets are fixed"),
        "gpu_to_numa_mapping": _NO_NUMA,
        "local_hostname metadata_server master_server_address protocol device_name global_segment_size "
        "local_buffer_size transfer_timeout enable_nixl_storage nixl_*": _NO_RDMA,
    },
    EXTRA,
)

VARIABLES = table(
    {
        "CONFIG_FILE": protective(part("", "the file is read, unless another of LMCache's is given")),
        "API_KEY HTTP_API_KEY": protective(maps("http_key")),
        "API_KEY_FILE HTTP_API_KEY_FILE": protective(maps("http_key", convert.key_files, "the file's first key")),
        "MP_TRANSFER_MODE": maps("transfer", convert.transfer, "lmcache_driven is 'server'"),
        "COORDINATOR_URL": maps("fleet", convert.coordinator, "if it is a URL of Redis or Valkey; else a note"),
        "RESP_USERNAME RESP_PASSWORD": protective(part("remote", "of Redis or Valkey")),
        "RESP_HOST RESP_PORT": unsupported("write the host and port in the URL"),
        "COORDINATOR_ADVERTISE_IP": unneeded("'fleet_advertise' is worked out, or can be set"),
        "COORDINATOR_HEARTBEAT_INTERVAL COORDINATOR_EVENT_REPORTING COORDINATOR_EVENT_FLUSH_INTERVAL": unneeded(
            "a daemon with 'fleet' always announces what it holds"
        ),
        "MQ_TIMEOUT": unneeded("a call that takes longer than 'timeout' is a miss"),
        "TRACK_USAGE USAGE_TRACK_*": unneeded("kvloom sends no telemetry"),
        "LOG_LEVEL DISABLE_BANNER": unneeded("in an engine, kvloom logs at the engine's level"),
        "FORCE_SKIP_SAVE": protective(refused("unset it, and give vLLM the kv_role kv_consumer, which stores nothing")),
    },
    "LMCACHE_",
)

CONNECTOR_KEYS = table(
    {
        "host port server_urls": part("address", "the port's socket"),
        "autostart autostart.server_args": part("listen", "the engine starts a daemon there, with those flags"),
        "save_decode_cache": KEYS["save_decode_cache"],
        "mp_transfer_mode": VARIABLES["LMCACHE_MP_TRANSFER_MODE"],
        "mq_timeout": VARIABLES["LMCACHE_MQ_TIMEOUT"],
        "heartbeat_interval autostart.wait_timeout": unneeded("a client reconnects whenever the daemon is there"),
        "eager_prefetch nonblocking_lookup_status": _IN_BACKGROUND,
        "isolated_ipc use_vmm_api": NO_SHARED_IPC,
        "lazy_offload lazy_offload_*": unsupported("KV is stored as soon as it is computed, in the background"),
        "transfer_intermediate_tensors": KEYS["hidden_state_layers"],
    },
    "lmcache.mp.",
) | table(
    {
        "lmcache.max_tokens_per_load": unsupported("a hit is loaded whole, in the background"),
        "use_native lmcache_rpc_port": KEYS["py_enable_gc"],
        "discard_partial_chunks": unneeded("only whole chunks are stored, unless 'tail' is on"),
        "skip_last_n_tokens": protective(refused("send kvloom.max_offload_tokens to store only a prompt's start")),
    }
)
