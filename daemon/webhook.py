"""Posts its standard input to `$RLCTL_WEBHOOK`, and to nowhere else."""

import os
import sys
import urllib.error
import urllib.request

from rlctl.system import http_client


def main() -> None:
    try:
        headers = {"Content-Type": "application/json", "User-Agent": "rlctl"}
        request = urllib.request.Request(os.environ["RLCTL_WEBHOOK"], sys.stdin.buffer.read(), headers)
        http_client.opener().open(request, timeout=20).close()
    except urllib.error.HTTPError as error:
        sys.exit(f"HTTP {error.code}")
    except urllib.error.URLError as error:
        sys.exit(str(error.reason))
    except Exception as error:  # its message could quote a part of the URL
        sys.exit(type(error).__name__)


if __name__ == "__main__":
    main()
