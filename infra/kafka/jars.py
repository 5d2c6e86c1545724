"""Finds Java and Apache Kafka's jars."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tokentape.schemas.base import OperatorError

logger = logging.getLogger(__name__)

OLDEST_JAVA = 17
_POM = Path(__file__).with_name("pom.xml")


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=f"{home}/bin" if home else None)
    advice = (
        f"Kafka needs Java {OLDEST_JAVA} or later (apt install default-jre-headless, "
        "or brew install openjdk)"
    )
    if java is None:
        raise OperatorError(f"no java in {'JAVA_HOME' if home else 'PATH'}: {advice}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if version is None or int(version[1]) < OLDEST_JAVA:
        raise OperatorError(f"{java} is too old or does not run: {advice}")
    return java


def find_jars() -> Path:
    """The folder of jars: `KAFKA_HOME`'s, or one that Maven fills once."""
    if home := os.environ.get("KAFKA_HOME"):
        jars = Path(home, "libs")
        if not any(jars.glob("kafka_*-4.*.jar")):
            raise OperatorError(f"KAFKA_HOME is set, but {jars} holds no Apache Kafka 4")
        return jars
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokentape")
    jars = cache / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]}"
    if not jars.exists():
        _download(jars)
    return jars


def _download(jars: Path) -> None:
    maven = shutil.which("mvn")
    if maven is None:
        raise OperatorError(
            "Maven is needed to fetch Kafka (apt install maven, or brew install maven); "
            "or set KAFKA_HOME to an unpacked Apache Kafka 4"
        )
    logger.info("fetching Apache Kafka with Maven into %s", jars)
    jars.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=jars.parent) as scratch:
        shutil.copy(_POM, scratch)
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        result = subprocess.run(
            [maven, "--batch-mode", "--quiet", *goal], cwd=scratch, capture_output=True, text=True
        )
        if result.returncode != 0:
            output = result.stdout + result.stderr
            reason = re.search(r"\[ERROR\] (.+)", output)
            raise OperatorError(
                f"Maven could not fetch Kafka: {reason[1] if reason else output.strip()[-300:]}"
            )
        # The folder appears whole or not at all. If it is there, another process was quicker.
        with suppress(OSError):
            Path(scratch, "jars").rename(jars)
