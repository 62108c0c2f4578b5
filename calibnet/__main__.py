"""The `calibnet` program."""

from typing import NoReturn

from calibnet.allocator import release_free_memory, restart_with_tunables


def run_process() -> NoReturn:
    restart_with_tunables()
    from calibnet.cli.main import main  # after the restart, which would repeat the import

    try:
        main()
    finally:
        release_free_memory()  # unloading torch's libraries reads another 100 MB of them


if __name__ == "__main__":
    run_process()
