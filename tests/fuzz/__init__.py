"""Feeds damaged input to every reader that we wrote. `python -m tests.fuzz --help` has the long mode.

`TARGETS` names them. To add one, write a function that makes valid files in the working folder, and yields a
`Seed` for each.
"""

from tests.fuzz import network, stored, users

TARGETS = {
    target.__name__: target
    for target in (
        *(network.messages, network.codecs, network.greeting, network.registry, network.desk),
        *(network.frames, network.tickets),
        *(stored.checkpoints, stored.forged_checkpoints, stored.tensor_files, stored.worker_state),
        *(stored.tables, stored.run_folders),
        *(users.jobs, users.hosts, users.package_lists, users.weights),
        *(users.engine_layers, users.caffe, users.caffe_layers, users.singa),
        *(users.csv, users.arrays, users.records, users.lists_and_texts, users.means),
    )
}
