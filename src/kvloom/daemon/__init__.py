"""The daemon: the one owner of a store, on a Unix socket. It never imports torch."""
