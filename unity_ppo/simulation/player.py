"""`unity-ppo-sim`: the simulated player, which a trainer launches like a Unity build."""

import json
import logging
import os
import signal
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from unity_ppo.simulation import standalone
from unity_ppo.simulation.academy import Academy, AgentInfoBatch
from unity_ppo.simulation.codec import MessageCodec
from unity_ppo.simulation.connection import DisconnectedError, TrainerClient
from unity_ppo.simulation.progress_log import ProgressLog
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.simulation.scenes.shapes import parse_scene
from unity_ppo.simulation.specs import ProtocolError
from unity_ppo.simulation.wire_format import WireFormat
from unity_ppo.unity_protocol import COMMUNICATION_VERSION

logger = logging.getLogger(__name__)

EDITOR_PORT = 5004
EXIT_ERROR = 1
EXIT_CRASH = 3
_RESET_COMMAND, _QUIT_COMMAND = 1, 2


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Parse `argv`, ignoring unknown arguments, and store the selected scene in `scripts`."""
    parser = ArgumentParser(
        prog="unity-ppo-sim",
        description="A simulated Unity player. Like a Unity build, it ignores unknown arguments.",
        allow_abbrev=False,
        # `-h` would match Unity arguments such as -hideWindow.
        add_help=False,
    )
    add = parser.add_argument
    add("--help", action="help", help="show this help message")
    add("--mlagents-port", dest="port", type=_parse_positive_int, help="trainer port on localhost")
    add("-logFile", dest="log_file", default="-", metavar="PATH", help="log file (default stdout)")
    add("--scene", choices=SCENES, default="3dball", help="the simulated scene (default 3dball)")
    add("--behaviors", type=parse_scene, metavar="JSON", help="define a scene with custom shapes")
    add("--model", type=Path, nargs="+", metavar="ONNX", help="evaluate models with no trainer")
    add("--record", type=Path, metavar="DEMO", help="record the heuristic to a .demo file")
    episodes_help = "number of episodes for --model or --record (default 200)"
    add("--episodes", type=_parse_positive_int, default=200, metavar="N", help=episodes_help)
    add("--agents", type=_parse_positive_int, metavar="N", help="number of agents per behavior")
    add("--editor", action="store_true", help=f"emulate the Editor (default port {EDITOR_PORT})")
    add("--stop-after", type=int, metavar="N", help="disconnect after N exchanges")
    add("--crash-after", type=int, metavar="N", help="exit without disconnecting after N exchanges")
    add("--hang-after", type=int, metavar="N", help="stop responding after N exchanges")
    add("--garble-after", type=int, metavar="N", help="omit one observation after N exchanges")
    add("--pause-after", type=int, metavar="N", help="pause once, after N exchanges")
    add("--pause-seconds", type=float, default=1.0, metavar="S", help="pause duration in seconds")
    add("--tick-ms", type=float, default=0.0, metavar="X", help="extra CPU ms per physics tick")
    add("--package-version", default="3.0.0", help="Unity package to emulate (default 3.0.0)")
    add("--communication-version", default=COMMUNICATION_VERSION, help="protocol version to send")
    add("--report", type=Path, metavar="DIR", help="append progress to DIR/<port>-<pid>.jsonl")
    args, _ = parser.parse_known_args(argv)
    args.scripts = args.behaviors or SCENES[args.scene]
    if args.editor and args.port is None:
        args.port = EDITOR_PORT
    return args


def _sleep_forever() -> NoReturn:
    while True:
        time.sleep(60)


class SimulatedPlayer:
    """Runs a scene and exchanges its infos and actions with a connected trainer."""

    def __init__(
        self, args: Namespace, client: TrainerClient, progress_log: ProgressLog, init_input: Any
    ) -> None:
        self._args, self._client, self._progress_log = args, client, progress_log
        # Unity accepts negative seeds and NumPy does not.
        rng = np.random.default_rng(init_input.seed % 2**32)
        self._academy = Academy(args.scripts, args.agents, rng)
        wire_format = WireFormat.from_version(args.package_version, init_input.capabilities)
        self._codec = MessageCodec(self._academy.state, wire_format)
        self._exchange_count = 0
        self._cpu_time_offset = 0.0

    def run_scene(self, first_input: Any) -> None:
        """Step the scene until `--stop-after`. Raise `DisconnectedError` if the trainer quits."""
        self._academy.state.side_channels.process_messages(first_input.side_channel)
        self._academy.reset()
        while self._exchange_count != self._args.stop_after:
            if queued_infos := self._academy.collect_infos():
                self._inject_faults()
                self._handle_reply(queued_infos, self._exchange_infos(queued_infos))
            self._academy.apply_actions()
            if self._args.tick_ms:
                self._consume_cpu_time()
        logger.info("Stopping after %d exchanges", self._exchange_count)
        self._client.send_disconnect()

    def _exchange_infos(self, queued_infos: list[AgentInfoBatch]) -> Any:
        message = self._codec.encode_step(queued_infos)
        if self._exchange_count == self._args.garble_after:
            info_list = message.unity_output.rl_output.agentInfos[queued_infos[0].behavior_name]
            del info_list.value[0].observations[-1]
        for infos in queued_infos:
            decision_count = 0 if infos.is_done else len(infos.indices)
            self._progress_log.record_decisions(decision_count, infos.episode_returns)
        start_time = time.perf_counter()
        try:
            reply = self._client.exchange_message(message)
        finally:
            self._progress_log.record_wait(time.perf_counter() - start_time)
        self._exchange_count += 1
        if not reply.HasField("rl_input"):
            raise ProtocolError("a reply has no rl_input, so later actions would be misaligned")
        return reply.rl_input

    def _handle_reply(self, queued_infos: list[AgentInfoBatch], rl_input: Any) -> None:
        self._academy.state.side_channels.process_messages(rl_input.side_channel)
        if rl_input.command == _QUIT_COMMAND:
            raise DisconnectedError("the trainer sent QUIT")
        self._codec.check_behavior_names(rl_input)
        if rl_input.command == _RESET_COMMAND:
            logger.info("Reset after %d exchanges", self._exchange_count)
            self._academy.reset()
        else:
            self._codec.dispatch_actions(queued_infos, rl_input)

    def _inject_faults(self) -> None:
        if self._exchange_count == self._args.crash_after:
            logger.error("Crashing after %d exchanges", self._exchange_count)
            self._progress_log.write_line()
            os._exit(EXIT_CRASH)
        if self._exchange_count == self._args.hang_after:
            logger.info("Hanging after %d exchanges", self._exchange_count)
            _sleep_forever()
        if self._exchange_count == self._args.pause_after:
            logger.info("Pausing after %d exchanges", self._exchange_count)
            time.sleep(self._args.pause_seconds)

    def _consume_cpu_time(self) -> None:
        # Consume CPU time, so that players on one core contend for it as Unity builds do.
        # The overshoot is deducted from the next tick because this clock is coarse on Windows.
        deadline = time.thread_time() + self._cpu_time_offset + self._args.tick_ms / 1000
        while (cpu_time := time.thread_time()) < deadline:
            pass
        self._cpu_time_offset = deadline - cpu_time


def _configure_logging(log_file: str) -> None:
    handler: logging.Handler = logging.StreamHandler(sys.stdout)
    if log_file != "-":
        Path(log_file).parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(log_file, "w", encoding="utf-8")
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])


def _connect_and_run(args: Namespace, client: TrainerClient, progress_log: ProgressLog) -> None:
    versions = args.package_version, args.communication_version
    try:
        init_input, first_input = client.perform_handshake(*versions)
    except DisconnectedError as error:
        # Unity neither retries nor quits: it runs without a trainer until it is terminated.
        logger.warning("No trainer on port %d (%s); running without a trainer", args.port, error)
        _sleep_forever()
    logger.info("Connected: seed = %d, num_areas = %d", init_input.seed, init_input.num_areas)
    SimulatedPlayer(args, client, progress_log, init_input).run_scene(first_input)


def _run_standalone(args: Namespace) -> int:
    options = args.episodes, args.package_version
    model_paths = {path.stem: path for path in args.model or ()}
    behavior_names = {script.behavior.name for script in args.scripts}
    try:
        if args.record:
            standalone.record_demo(args.scripts, args.record, *options)
        elif behavior_names - model_paths.keys():
            raise ProtocolError(f"--model requires a <Behavior>.onnx for {sorted(behavior_names)}")
        else:
            print(json.dumps(standalone.evaluate_models(args.scripts, model_paths, *options)))
    except (ProtocolError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_ERROR
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the simulated player with the arguments `argv` and return its exit code."""
    args = parse_arguments(argv)
    if args.model or args.record:
        return _run_standalone(args)
    _configure_logging(args.log_file)
    logger.info("Simulated player, scene %s, process %d", args.scene, os.getpid())
    # Exit through SystemExit, so that `finally` writes the last line of the progress log.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda signum, _: sys.exit(128 + signum))
    if args.port is None:
        logger.warning("Neither --mlagents-port nor --editor was given; running without a trainer")
        _sleep_forever()
    client, progress_log = TrainerClient(args.port), ProgressLog(args.report, args.port)
    try:
        _connect_and_run(args, client, progress_log)
    except DisconnectedError as error:
        logger.info("Quitting: %s", error)
    except ProtocolError as error:
        logger.error("Protocol error: %s", error)
        return EXIT_ERROR
    finally:
        progress_log.write_line()
        client.close()
    return 0


if __name__ == "__main__":
    sys.exit(main())
