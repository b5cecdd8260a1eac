"""Build the kernel and initramfs that guests boot.

The kernel's package is downloaded and unpacked, never installed, so this needs no root. The same
kernel and the same build of teesched give the same bytes.
"""

import argparse
import json
import sys
from pathlib import Path

from teesched.system import native

EXAMPLES = """\
  teesched image build
  teesched image build -o /opt/guest --kernel linux-image-6.12-amd64
  teesched image build -o /opt/guest --kernel ./linux-image-custom.deb
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["build"])
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=native.GUEST_IMAGE,
        metavar="DIR",
        help="where to write the image (default: %(default)s)",
    )
    parser.add_argument(
        "--kernel",
        metavar="PACKAGE|DEB|DIR",
        help="an apt package, a .deb, or a directory with boot/ and lib/modules/ "
        "(default: Debian's kernel, 6.12 or later)",
    )
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="keep the unpacked kernel here for later builds"
    )
    parser.add_argument("--json", action="store_true", help="print the image's manifest")


def run(args: argparse.Namespace) -> int:
    from teesched import image

    manifest = image.build(args.output, native.find("teesched-init"), args.kernel, args.cache)
    for group, loss in image.LOSSES.items():
        if group not in manifest["drivers"]:
            lack = f"Linux {manifest['kernel']} has no {group} driver, so {loss}"
            print(f"teesched: warning: {lack}; give another --kernel", file=sys.stderr)
    if args.json:
        print(json.dumps(manifest, indent=2))
    else:
        print(f"Wrote a guest image with Linux {manifest['kernel']} to {args.output}")
    return 0
