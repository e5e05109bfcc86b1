"""The `keel` command. Results go to stdout, and progress and errors to stderr."""

import errno
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from keel.cli.commands import app
from keel.errors import UserError, describe


def main(arguments: Sequence[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except (UserError, CycloptsError, PermissionError, NotADirectoryError) as error:
        print(f"keel: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("keel: interrupted. The same command resumes a run from its last checkpoint.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        sys.exit(141)
    except Exception as error:
        from keel.run.parts import place_in_user_code

        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            print(f"keel: {error}. Make room, and give the same command again.", file=sys.stderr)
            sys.exit(2)
        if not (place := place_in_user_code(error)):
            raise
        print(f"keel: {place}: {describe(error)}", file=sys.stderr)
        sys.exit(2)
