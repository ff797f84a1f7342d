"""The README's fine-tune: SFTTrainer with LoRA on a pretrained model, over ssh and a slow link."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.harness import Process, assert_close, wait_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "sft_lora.py"
MODEL, STEPS, PATIENCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 1200


def logged_losses(folder):
    state = json.loads((folder / "checkpoints" / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    return [logs["loss"] for logs in state["log_history"]]


@pytest.mark.slow
@pytest.mark.timeout(2 * PATIENCE)
def test_the_adapter_of_one_process_comes_back_though_the_chiefs_host_was_cut_off(
    network, launch_on, started, tmp_path
):
    pytest.importorskip("trl")
    import huggingface_hub
    import peft
    import transformers

    try:  # The hosts reach no hub, so they read the model from this machine's cache.
        transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    model = Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent

    def chat(number):
        answer = f"Aye, captain: {number + 1}."
        question = [{"role": "user", "content": f"What follows {number}?"}]
        return {"prompt": question, "completion": [{"role": "assistant", "content": answer}]}

    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat(n)) + "\n" for n in range(100)))
    arguments = [data, "--model", model, "--steps", STEPS]
    (plain := tmp_path / "plain").mkdir()
    source = EXAMPLE.read_text().replace("pscluster.transformers.distribute(trainer)", "trainer")
    (plain / "train.py").write_text(source.replace("import pscluster.transformers", ""))
    offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    started.append(Process([sys.executable, "train.py", *arguments], plain, offline))
    started[-1].wait(seconds=PATIENCE)

    network.shape("100mbit")
    keys = {
        "cluster__env": "[HF_HUB_OFFLINE, CUDA_VISIBLE_DEVICES, OMP_NUM_THREADS]",
        "cluster__start_timeout": PATIENCE,
    }
    run = launch_on(["host1", "host2"], EXAMPLE, script_args=arguments, env=offline, **keys)

    def until(step, workers):
        def is_there():
            assert run.process.poll() is None, run.output
            views = run.events("view")
            return (
                views and len(views[-1]["shares"]) == workers and (run.status() or {}).get("step", 0) >= step
            )

        wait_until(is_there, lambda: run.output, PATIENCE)

    until(6, workers=2)
    network.isolate(network.hosts[0])
    until(12, workers=1)
    network.heal()
    until(12, workers=2)
    run.wait(seconds=PATIENCE)

    print(run.output)
    assert [run.events("view")[at]["chief"] for at in (0, -1)] == ["worker-0", "worker-1"]
    outputs = run.out / "outputs"
    losses = logged_losses(outputs)
    assert losses == pytest.approx(logged_losses(plain), abs=1e-4) and losses[-1] < losses[0] / 2
    adapters = (load_file(folder / "adapter" / "adapter_model.safetensors") for folder in (outputs, plain))
    assert_close(*adapters, tolerance=1e-4)
    assert len(list(outputs.rglob("adapter/adapter_model.safetensors"))) == 1
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(outputs / "adapter")
    inputs = tokenizer.apply_chat_template(
        chat(123)["prompt"], add_generation_prompt=True, return_tensors="pt"
    )
    text = tokenizer.decode(tuned.generate(**inputs, max_new_tokens=12, do_sample=False)[0])
    print(losses, text)
    assert "Aye, captain" in text
