"""The copy process, which does an engine's loads and stores with `transfer: server` or `auto`.

Each process of an engine starts its own. It maps the engine's pages, and is one more client of the daemon. Messages to
users call it the copier.

    In the engine:         transfers.py sends the commands, and process.py starts and watches the process
    In the copy process:   __main__.py and server.py answer the commands
    In both:               messages.py has the commands, and sharing.py the mapping of the pages
"""
