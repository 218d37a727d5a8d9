"""The serving page's figures."""

from typing import Any

from pic_compressor.model.hub.card_tables import interval

from . import harness, pages

TITLES = {"agents": "Agents", "documents": "Documents", "chats": "Short chats"}
ABOUT = {
    "agents": "Their text, in 16 bits, is 4 times the cache. A turn brings a sentence as a tool's result, and most ask "
    "about an earlier or the present one.",
    "documents": "Each holds 3 documents in random order, and gives `ratio: 4`. Every document was shown once before.",
    "chats": "Each asks about one paragraph.",
}
NAMES = {"pic": "PIC", "llama-server": "llama.cpp", "no_context": "questions alone"}


def rate(run: dict[str, Any]) -> float:
    return run["turns"] / run["seconds"]


def row(title: str, server: str, runs: dict[str, Any]) -> list[str]:
    run = runs[server]
    speed = [""] * 4
    if server != "no_context":
        tokens = run["tokens"]
        shares = (tokens.get(kind, 0) / tokens["prompt_tokens"] for kind in ("cached_tokens", "compressed_tokens"))
        times = f"**{rate(run) / rate(runs['llama-server']):.2f}**" if server == "pic" else ""
        speed = [f"{rate(run):.2f}", times, *(f"{share:.0%}" for share in shares)]
    return [title, NAMES[server], *speed, interval(run["f1"]), f"{run['holds_answer']:.0%}", str(run["questions"])]


def note(name: str, runs: dict[str, Any]) -> str:
    setting = runs["setting"]
    count, threads = setting["conversations"], setting["hardware"]["threads"]
    return pages.prose(
        f"- **{TITLES[name]}:** {count} conversations of {runs['pic']['turns'] // count} turns and "
        f"{setting['tokens']:,} tokens. {ABOUT[name]} Replies have up to {setting['max_tokens']} tokens, on {threads} "
        f"thread{'s' * (threads > 1)}, with a cache of {setting['cache_bytes'] / 1e6:,.0f} MB. llama.cpp has "
        f"`{setting['llama_flags']}`."
    )


def tables() -> dict[str, str]:
    result = harness.recorded("serving")
    names = [name for name in TITLES if name in result]
    rows = [row(TITLES[name], server, result[name]) for name in names for server in NAMES if server in result[name]]
    header = ["Workload", "Server", "Turns/s", "Times", "Cached", "Compressed", "F1", "Holds the answer", "Questions"]
    setting = result[names[0]]["setting"]
    hardware = setting["hardware"]
    method = (
        f"8 clients, greedy replies and XQuAD's questions, with 95% intervals; one run of each. {hardware['device']} "
        f"({hardware['instructions']}), ours in {hardware['dtype']} with the CPU kernels. llama.cpp is "
        f"{setting['llama_build']}, and reads {setting['weights']}; its slots come on top of the cache's bytes."
    )
    notes = "\n".join(note(name, result[name]) for name in names)
    return {"comparison": "\n\n".join([pages.table(header, rows, left=2), notes, pages.prose(method)])}
