"""What real shells offer at a Tab."""

import os
import subprocess
import sys

import pytest

from tests.support.cli import Cli

# As readline calls a completion function.
BASH = """
source <(rlctl completion bash)
for COMP_LINE in "$@"; do
    read -ra COMP_WORDS <<< "$COMP_LINE"
    [[ $COMP_LINE == *" " ]] && COMP_WORDS+=("")
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMP_POINT=${#COMP_LINE} COMPREPLY=()
    $(complete -p rlctl | sed 's/.*-F \\([^ ]*\\).*/\\1/') rlctl "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[*]}"
done
"""
FISH = """
rlctl completion fish | source
for line in $argv
    echo (complete --do-complete $line | cut -f1)
end
"""
# Keys typed to a zsh in a terminal. With echo put before it, the completed line prints itself.
ZSH = r"""
zmodload zsh/zpty; zpty inner zsh -f
zpty -w inner 'bindkey -e; autoload -Uz compinit; compinit -u -D; source <(rlctl completion zsh)'
for typed in "ini\\tself" "grade quicks"; do
    zpty -w inner "$(printf "rlctl $typed\\t\\001echo GOT\\047\\047 ")"
    zpty -r inner shown $'*GOT rlctl *\n'
    echo ${${shown##*GOT rlctl }%%$'\r'*}
done
zpty -d inner
"""
OFFERS = {
    "rlctl su": {"submit"},
    "rlctl submit quickstart --fol": {"--follow"},
    "rlctl daemon st": {"start", "status", "stop"},
    "rlctl init s": {"sdpo", "selfplay", "sft"},
    "rlctl recipes sd": {"sdpo", "sdpo-demo"},
    "rlctl submit qu": {"quickstart", "quiet.toml", "quests/first.toml"},
    "rlctl tui zz": set(),
}


def shell(cli, folder, *command):
    (launcher := folder / "bin" / "rlctl").parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m rlctl "$@"\n')
    launcher.chmod(0o755)
    variables = cli.environment | {"PATH": f"{launcher.parent}:{os.environ['PATH']}", "HOME": str(folder)}
    variables["PYTHONPATH"] += os.pathsep + os.pathsep.join(sys.path)
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return [set(line.split()) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    "command",
    [("bash", "-c", BASH, "-"), pytest.param(("fish", "-c", FISH), marks=pytest.mark.fish)],
    ids=lambda command: command[0],
)
def test_a_shell_completes_commands_options_and_recipes_and_starts_no_daemon(command, tmp_path):
    (tmp_path / "quests").mkdir()
    for name in ("quiet.toml", "quests/first.toml", "questions.jsonl"):
        (tmp_path / name).touch()
    offers = shell(cli := Cli(tmp_path), tmp_path, *command, *OFFERS)
    assert dict(zip(OFFERS, offers, strict=True)) == OFFERS
    assert not cli.home.root.exists()


def test_bash_completes_the_name_of_a_run(rlctl, finished, tmp_path):
    (offered,) = shell(rlctl, tmp_path, "bash", "-c", BASH, "-", "rlctl tui lett")
    assert "letters" in offered


@pytest.mark.zsh
def test_zsh_completes_at_a_tab(tmp_path):
    assert shell(Cli(tmp_path), tmp_path, "zsh", "-fc", ZSH) == [
        {"init", "selfplay"},
        {"grade", "quickstart"},
    ]


def test_ls_loads_nothing_of_the_commands_for_setting_up():
    code = "import sys; from rlctl.cli import app; app.build('ls'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "rlctl.cli.runs" in loaded
    assert not {"rlctl.cli.setup", "pydantic", "cyclopts.completion.bash"} & set(loaded.split())


def test_the_help_for_all_commands_does_not_load_pydantic():
    code = "import sys; from rlctl.cli import app; app.run(['--help']); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
