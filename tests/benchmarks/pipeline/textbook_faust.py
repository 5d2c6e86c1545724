"""Baseline: Faust as its manual would have it. A record, a table write and a send for each token.

It does no parsing. Usage: textbook_faust KAFKA TOPIC FOLDER
"""

import sys

import faust
import uvloop


async def main(kafka, topic, folder):
    app = faust.App(
        topic,
        broker=f"kafka://{kafka}",
        datadir=folder,
        topic_partitions=1,
        topic_disable_leader=True,
        web_enabled=False,
    )
    tokens, deltas = app.topic(f"{topic}.in"), app.topic(f"{topic}.out")
    positions = app.Table("positions", default=int)

    @app.agent(tokens)
    async def process(stream):
        async for token in stream:
            positions[token["id"]] += 1
            await deltas.send(value={**token, "seq": positions[token["id"]]})

    await app.start()
    await app.wait_until_stopped()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
