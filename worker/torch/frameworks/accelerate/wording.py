"""The cures that the core's messages give to a script for Accelerate."""

from pscluster.worker.torch.frameworks.cures import EDITED_GRADIENT

CURES = {
    EDITED_GRADIENT: (
        r"\1 Clip with accelerator.clip_grad_norm_, and make other edits in a function that you give to "
        "register_step_pre_hook of the optimiser, before prepare()"
    ),
    r"(own copy on its own samples\.).*": r"\1 Pass that optimiser and its model to accelerator.prepare()",
    r"(a job trains one model), so a second join.*": (
        r"\1; prepare all networks before the first training loop, and start a job for each fold or trial"
    ),
    r"(the optimiser has a scheduler);.*": r"\1; pass it to accelerator.prepare()",
    r"^optimizer.step\(\) would change.*": (
        "the script steps the optimiser that it gave to accelerator.prepare(); step the one that came back"
    ),
    r"^no parameter has a gradient.*": (
        "no parameter has a gradient; call accelerator.backward(loss) before optimizer.step(), with no "
        "zero_grad() between them"
    ),
    r"Let a break, and the choice of an optimiser, depend only on .*": (
        "Let a break, a continue and a call of optimizer.step() depend only on counts of steps, on an "
        "evaluation, or on the loss as it is after optimizer.step()"
    ),
    r"if job.step\(\.\.\.\):": "if accelerator.sync_gradients:",
    r"a job.step\(\) that returned False": "a step that must be done again",
    r"job.step\(\)": "optimizer.step()",
    r"job.is_chief": "accelerator.is_main_process",
}
