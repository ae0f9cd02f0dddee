"""The product's worker process, on the stand-in device."""

import os
import sys

from headway.interpreter import frozen_gc

with frozen_gc():
    from benchmarks.host import device, models, voice
    from headway.models.device import Device
    from headway.worker import process

if __name__ == "__main__":
    models.install()
    voice.install()
    device.install(os.environ["STAND_IN_METER"])
    Device.choose = lambda *_, **__: Device(device.DEVICE, lanes=1, lane_threads=1)
    process.main(*sys.argv[1:])
