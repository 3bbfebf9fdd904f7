"""Adapters as users meet them: by name over HTTP, by `LoRARequest` in Python, and as the model itself."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from longstride import LLM, LongstrideError, LoRARequest, SamplingParams
from longstride.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE
from longstride.cli import main
from longstride.config.options import EngineOptions
from longstride.engine_process import messages
from longstride.engine_process.adapter_transfer import AdapterSender, restore_adapter
from tests.adapters import write_adapter
from tests.checkpoints import edit_json
from tests.server.running import open_front_end, server_thread

BASE = "tiny/model"
PROMPT = [5, 17, 3, 40, 41]
MESSAGES = [{"role": "user", "content": "the lazy dog"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SMALL = {"context_length": 128, "speculative_algorithm": "NONE", "cudagraph_capture_sizes": [4]}


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    """A folder with the adapters `sql` and `poet`."""
    root = tmp_path_factory.mktemp("adapters")
    write_adapter(AutoModelForCausalLM.from_pretrained(folder), root / "sql", seed=1, std=0.5)
    write_adapter(AutoModelForCausalLM.from_pretrained(folder), root / "poet", seed=2, std=0.5, r=20)
    return root


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, enable_lora=True, max_lora_rank=20, threads=1, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(llm, adapters):
    """The greedy tokens after PROMPT, by model name."""
    requests = [None, LoRARequest("sql", 1, adapters / "sql"), LoRARequest("poet", 2, str(adapters / "poet"))]
    tokens = complete_all(llm, requests)
    assert len(set(map(tuple, tokens))) == 3
    return dict(zip([BASE, "sql", "poet"], tokens, strict=True))


@pytest.fixture(scope="module")
def served(folder, adapters):
    modules = [f"sql={adapters / 'sql'}", json.dumps({"name": "poet", "path": str(adapters / "poet")})]
    with server_thread(folder, lora_modules=modules, allowed_lora_path=str(adapters), **SMALL) as served:
        yield served


def complete_all(llm, requests):
    results = llm.generate([PROMPT] * len(requests), SamplingParams(**GREEDY), lora_request=requests)
    return [result.outputs[0].token_ids for result in results]


def post_completion(served, **fields):
    return served.http.post("/v1/completions", json={"prompt": PROMPT, "return_token_ids": True} | GREEDY | fields)


def complete(served, **fields):
    return post_completion(served, **fields).raise_for_status().json()["choices"][0]["token_ids"]


def listed(served):
    return {card["id"]: card.get("parent") for card in served.http.get("/v1/models").json()["data"]}


def test_a_request_chooses_its_adapter_by_model_or_lora_path(served, expected):
    assert listed(served) == {BASE: None, "sql": BASE, "poet": BASE}
    assert complete(served) == complete(served, model=BASE) == expected[BASE]
    assert complete(served, model="sql") == complete(served, model=f"{BASE}:sql") == expected["sql"]
    assert complete(served, model=BASE, lora_path="poet") == expected["poet"]
    assert post_completion(served, model="sql", lora_path="poet").status_code == 400

    body = {"input_ids": [PROMPT] * 3, "lora_path": ["poet", None, "sql"], "sampling_params": GREEDY}
    outputs = served.http.post("/generate", json=body).json()
    assert [output["output_ids"] for output in outputs] == [expected["poet"], expected[BASE], expected["sql"]]


@pytest.mark.parametrize(
    ("route", "body", "output_key"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES}, "choices"),
        ("/v1/messages", {"messages": MESSAGES}, "content"),
        ("/v1/responses", {"input": MESSAGES}, "output"),
    ],
)
def test_every_api_applies_the_adapter_and_refuses_an_unknown_name(served, route, body, output_key):
    def post(model):
        return served.http.post(route, json=body | GREEDY | {"model": model})

    def without_ids(response):
        return [item | {"id": None} for item in response[output_key]]

    adapted = post("sql").json()
    assert adapted["model"] == "sql"
    assert without_ids(adapted) == without_ids(post("sql").json()) != without_ids(post(BASE).json())
    assert post("sq1").status_code == 404


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_an_adapter_is_loaded_replaced_and_unloaded_while_the_server_runs(served, adapters, expected, prefix):
    def load(path, **fields):
        return served.http.post(f"{prefix}/load_lora_adapter", json={"lora_name": "new", "lora_path": path} | fields)

    def unload():
        return served.http.post(f"{prefix}/unload_lora_adapter", json={"lora_name": "new"})

    assert load(str(adapters / "sql")).status_code == 200
    assert load("poet", load_inplace=False).status_code == 400
    assert complete(served, model="new") == expected["sql"]
    assert load("poet", **{"load_inplace": True} if prefix else {}).status_code == 200
    assert complete(served, model="new") == expected["poet"]

    assert unload().status_code == 200
    assert unload().status_code == 404
    assert "new" not in listed(served)
    assert post_completion(served, model="new").json()["error"]["code"] == "model_not_found"
    assert post_completion(served, lora_path="new").status_code == 404


def test_a_load_that_fails_leaves_the_name_as_it_was(served, adapters, expected):
    broken = shutil.copytree(adapters / "poet", adapters / "broken")
    edit_json(broken / CONFIG_FILE, r=3)

    response = served.http.post("/load_lora_adapter", json={"lora_name": "sql", "lora_path": "broken"})
    assert response.status_code == 400
    assert "lora_A.weight" in response.text
    assert served.http.post("/load_lora_adapter", json={"lora_name": BASE, "lora_path": "sql"}).status_code == 400
    assert complete(served, model="sql") == expected["sql"]


def test_only_the_allowed_folder_is_read(served, adapters, tmp_path):
    outside = shutil.copytree(adapters / "sql", tmp_path / "outside")
    (adapters / "folder-link").symlink_to(outside)
    with_link = shutil.copytree(adapters / "sql", adapters / "file-link")
    (with_link / WEIGHTS_FILE).unlink()
    (with_link / WEIGHTS_FILE).symlink_to(outside / WEIGHTS_FILE)

    answers = set()
    for path in (str(outside), f"../{tmp_path.name}/outside", "folder-link", "file-link", "owner/absent", "a\0b"):
        response = served.http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": path})
        answers.add((response.status_code, response.json()["error"]["message"].partition(",")[0]))
    assert answers == {(400, "lora_path must be a folder inside --allowed-lora-path")}


def test_loading_is_off_unless_a_folder_is_allowed(folder, adapters, one_slot):
    body = {"lora_name": "sql", "lora_path": str(adapters / "sql")}
    assert one_slot.http.post("/v1/load_lora_adapter", json=body).status_code == 404
    assert "--enable-lora" in post_completion(one_slot, lora_path="sql").text

    with server_thread(folder, lora_modules=[f"sql={adapters / 'sql'}"], **SMALL) as served:
        for route in ("/v1/load_lora_adapter", "/unload_lora_adapter"):
            assert served.http.post(route, json=body).status_code == 403


def test_the_terminal_refuses_adapters_that_it_could_not_choose(capsys):
    assert main(["generate", "m", "prompt", "--lora-modules", "a=b"]) != 0
    assert "give the adapter as MODEL" in capsys.readouterr().err


def test_a_peft_folder_is_served_as_a_model(adapters, expected):
    with server_thread(adapters / "poet", **SMALL) as served:
        assert complete(served, model="any name") == expected["poet"]


def test_the_library_reads_an_adapter_again_when_its_files_change(llm, adapters, expected, tmp_path):
    request = LoRARequest("policy", 1, tmp_path)
    for name in ("sql", "poet"):
        shutil.copytree(adapters / name, tmp_path, dirs_exist_ok=True)
        assert complete_all(llm, [request]) == [expected[name]]

    with pytest.raises(LongstrideError, match="one LoRARequest, or a list of 1"):
        llm.generate(PROMPT, lora_request=[request, request])


def test_an_engine_process_gets_an_adapter_once_and_drops_it_with_the_front_end(folder, adapters):
    with open_front_end(folder, lora_modules=[f"sql={adapters / 'sql'}"], **SMALL) as front_end:
        inputs = front_end.inputs.with_adapter(front_end.adapters.require("sql").adapter)
        request = inputs.prepare_one(PROMPT, SamplingParams()).request
        sender = AdapterSender()

        keep, add = sender.commands_for(request)
        assert add.request.lora.modules == {}
        assert restore_adapter(add.request, {keep.adapter.digest: keep.adapter}) == request
        assert list(sender.commands_for(request)) == [add]

        front_end.adapters.unload("sql")
        del inputs, request, keep
        drop, _ = sender.commands_for(front_end.inputs.prepare_one(PROMPT, SamplingParams()).request)
        assert drop == messages.DropAdapter(add.request.lora.digest)


@pytest.mark.parametrize(
    ("entries", "message"), [(["a=x", "a=y"], "names a twice"), (["=x"], "lacks a name"), (["{a"], "not JSON")]
)
def test_a_wrong_entry_of_lora_modules_is_refused(entries, message):
    with pytest.raises(LongstrideError, match=message):
        EngineOptions(lora_modules=entries)
