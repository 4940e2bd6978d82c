"""Experiments made from a project's recipe, and what must be true of them."""

import driver
from cluster import children, until

WEIGHTS = "model/adapter_model.safetensors"
# Long enough to be interrupted several times, with every source of randomness on.
LONG_RUN = {
    "training.steps": 1200,
    "training.checkpoint_every": 70,
    "lora.dropout": 0.1,
    "data.validation": 0.2,
    "evaluation.every": 140,
}
ENDLESS = {"training.steps": 10**8, "training.checkpoint_every": 100}


class Runs:
    def __init__(self, api, project):
        self.api, self.project = api, project

    def arguments(self, settings=None, *options):
        return ["submit", self.project.recipe, *driver.assignments(settings or {}), *options]

    def submit(self, settings=None, *options):
        return self.api.cli(*self.arguments(settings, *options))[0]["id"]

    def finish(self, settings=None, *options):
        return self.submit(settings, *options, "--wait")

    def saved(self, experiment, after=0):
        """Waits for a checkpoint after that step, and for steps past it. Gives its step."""
        path = f"experiments/{experiment}/checkpoints"
        step = until(lambda: max((item["step"] for item in self.api.items(path) if item["step"] > after), default=0))
        self.api.when(experiment, lambda state: state["step"] > step)
        return step

    def log(self, experiment):
        return "\n".join(line["message"] for line in self.api.items(f"experiments/{experiment}/logs"))

    def assert_same_as(self, experiment, local):
        """The same weights to the byte, and every step's figures once in the metrics, the stream and the folder."""
        state = self.api.at_rest(experiment)
        assert state["status"] == "succeeded", self.log(experiment)
        [weights] = (local / "model").glob("*.safetensors")
        assert self.api.file(experiment, f"model/{weights.name}") == weights.read_bytes()
        steps = [(event["step"], event["loss"]) for event in driver.events(local, "step")]
        scores = [(event["step"], event["scores"]["loss"]) for event in driver.events(local, "evaluated")]
        series = {item["name"]: item for item in self.api.items(f"experiments/{experiment}/metrics", points=10000)}
        for name, expected in [("loss", steps), ("validation_loss", scores)]:
            stored = series.get(name, {"steps": [], "values": [], "count": 0})
            assert list(zip(stored["steps"], stored["values"], strict=True)) == expected
            assert stored["count"] == len(expected)
        updates = [update for _, update in self.api.updates(experiment)]
        assert [(update["step"], update["loss"]) for update in updates if update["type"] == "step"] == steps
        assert [update["step"] for update in updates if update["type"] == "evaluated"] == [step for step, _ in scores]
        assert self.api.file(experiment, "events.jsonl").count(b'"type":"step"') == len(steps)
        return state


def engine_of(worker_pid):
    return until(lambda: children(worker_pid))[0]
