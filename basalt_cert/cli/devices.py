from basalt_cert.cli.common import AsJson, print_json


def devices(as_json: AsJson = False) -> None:
    """List the devices, their vendors and their stacks."""
    from msgspec.structs import asdict

    from basalt_cert.devices.profiles import vendor_of
    from basalt_cert.render.catalogue import print_devices
    from basalt_cert.runs.discover import discover, providers
    from basalt_cert.stacks.libraries import usable_stacks
    from basalt_cert.worker.process import Worker

    with Worker() as worker:
        inventory, provided = discover(worker), providers(worker)
    listed = [
        {
            "number": None if device.problem else number,
            **asdict(device),
            "vendor": vendor_of(device),
            "stacks": [] if device.problem else usable_stacks(device),
            "providers": provided.get(device.id, {}),
        }
        for number, device in enumerate(inventory.usable + inventory.unusable)
    ]
    if as_json:
        print_json({"devices": listed})
    else:
        print_devices(listed)
