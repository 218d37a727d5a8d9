"""The serving page's figures."""

from typing import Any

from pic_compressor.model.hub.card_tables import interval

from . import harness, pages

NAMES = {"pic": "`pic-compressor serve`", "llama-server": "`llama-server`", "transformers": "`transformers serve`"}


def comparison(result: dict[str, Any]) -> str:
    servers, setting = result["servers"], result["setting"]["requests"]
    opening, steady = (len(servers["pic"][phase]["waits"]) for phase in ("opening", "steady"))
    rows = []
    for name, own in servers.items():
        phases = [own[phase] for phase in ("opening", "steady") if phase in own]
        count, rate = sum(len(p["waits"]) for p in phases), len(own["steady"]["waits"]) / own["steady"]["seconds"]
        overall, wait = count / sum(phase["seconds"] for phase in phases), own["steady"]["first_token"]
        rows.append([NAMES[name], f"{rate:.3f}", f"{wait:.1f}", f"{overall:.3f}", interval(own["f1"]), str(count)])
    header = ["Server", "Requests a second", "Median first token, s", "The rate from cold", "F1", "Requests"]
    hardware, llama = setting["hardware"], servers["llama-server"]
    return (
        f"{setting['clients']} clients ask about {setting['each']} of {setting['documents']} XQuAD documents of "
        f"{setting['tokens']:,} tokens, in random order, for up to {setting['max_tokens']} tokens. {opening} requests "
        f'show every document once, and then {steady} are timed; "from cold" and F1 count all. '
        "transformers keeps nothing between requests, and got only the first timed ones.\n\n"
        f"{pages.table(header, rows)}\n\n"
        f"Brackets are 95% intervals. Without documents, F1 is {interval(result['controls']['no_documents'])}; it is "
        f"low throughout, as chat replies are sentences. {hardware['device']}, {hardware['threads']} threads, ours in "
        f"{hardware['dtype']}. llama.cpp is {llama['build']}, with {llama['weights']} weights and `{llama['flags']}`; "
        f"transformers has `{servers['transformers']['flags']}`."
    )


def soak(result: dict[str, Any]) -> str:
    kinds, memory = result["kinds"], result["resident_mb"]
    return (
        f"On a random decoder of {result['decoder_parameters']:,} weights, {sum(kinds.values()):,} mixed requests "
        f"({kinds['malformed']} with a field garbled, {kinds['dropped'] + kinds['half sent']} dropped) gave "
        f"{result['server_errors']} server errors and {result['wrong']} wrong replies. Memory was {memory[0]:,.0f} MB "
        f"after a tenth of them, and {memory[-1]:,.0f} MB at the end."
    )


def tables() -> dict[str, str]:
    result = harness.recorded("serving")
    return {"comparison": comparison(result), "soak": soak(result["soak"]["mixed"])}
