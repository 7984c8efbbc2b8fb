"""ScienceWorld's simulator, in a JVM of its own."""

import json
import os
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from arl_envs.errors import SetupError
from arl_envs.resources import cache_folder

_JAVA_OPTIONS = [
    # The simulator keeps objects in hash sets. With random hashes, the same actions give different episodes.
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:hashCode=2",
    # Many run at once, so each keeps to few threads and a small heap.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Xms32m",
    "-Xmx2g",
    "-XX:-UsePerfData",  # which would be a file in /tmp
]


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    if java is None:
        place = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise SetupError(f"ScienceWorld needs Java, but there is none {place}. Try: apt install default-jre-headless")
    return java


class Simulator:
    """Starts the JVM, and holds its Python interface as `server`.

    The package's own wrapper takes no JVM options, and lists every valid action on every step, which is slow.
    """

    def __init__(self) -> None:
        from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
        from scienceworld.constants import BASEPATH, JAR_PATH

        java = find_java()
        try:
            # It listens on loopback, obeys only the token's holder, and exits when this process's end of stdin closes.
            port, token, self._process = launch_gateway(
                classpath=JAR_PATH,
                javaopts=_JAVA_OPTIONS,
                java_path=java,
                cwd=BASEPATH,
                die_on_exit=True,
                enable_auth=True,
                return_proc=True,
            )
        except ValueError:  # it printed no port
            raise SetupError(f"{java} did not start. ScienceWorld needs OpenJDK; check `java -version`.") from None
        self._gateway = JavaGateway(gateway_parameters=GatewayParameters(port=port, auth_token=token))
        self.server = self._gateway.jvm.scienceworld.runtime.pythonapi.PythonInterface()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._gateway.close()
        self._gateway._gateway_client.is_connected = False  # or each Java object's finalizer would dial the old port
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()


@cache
def describe(tasks: tuple[str, ...], simplifications: str) -> dict[str, dict[str, Any]]:
    """Each task's action templates, and its variations by split. Only the simulator knows them, so they are cached."""
    file = cache_folder("scienceworld") / f"{version('scienceworld')}-{simplifications or 'plain'}.json"
    with FileLock(f"{file}.lock"):
        known = json.loads(file.read_text()) if file.exists() else {}
        missing = [task for task in tasks if task not in known]
        if missing:
            known |= _ask_simulator(missing, simplifications)
            draft = Path(f"{file}.draft")
            draft.write_text(json.dumps(known))
            draft.replace(file)
    return {task: known[task] for task in tasks}


def _ask_simulator(tasks: list[str], simplifications: str) -> dict[str, dict[str, Any]]:
    found = {}
    simulator = Simulator()
    try:
        server = simulator.server
        for task in tasks:
            server.load(task, 0, simplifications, False)
            found[task] = {
                "actions": list(server.getPossibleActions()),
                "train": list(server.getVariationsTrain()),
                "dev": list(server.getVariationsDev()),
                "test": list(server.getVariationsTest()),
            }
    finally:
        simulator.close()
    return found
