"""The ways in which a command arrives, and the token that may be in it."""

import traceback

import pytest

from nbkit import Config, Error

SCRIPT = "train_dreambooth_lora.py"
FLAGS = ["--pretrained_model_name_or_path=base", "--instance_data_dir pics", "--center_crop", "--rank=8"]
ARGUMENTS = " ".join(FLAGS)
COMMAND = f"accelerate launch {SCRIPT} {ARGUMENTS}"
TOKEN = "hf_" + "aB3" * 11


def refusal(text, **overrides):
    with pytest.raises(Error) as caught:
        Config.from_command(text, **overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    "joint",
    [
        *[" \\\n  ", " \\  \n", "\\\n", " \\ ", "\\ ", " \\", " \\\r\n", " ^\r\n", " ^ ", " `\n", " ` ", "\n", "\n\n"],
        *[" \\ # it's needed\n", " # why\n", " \\\n # --seed=3 \\\n", " `# why` \\\n", " ^\nREM it's\n"],
        *[" \\\n> ", " `\n>> ", " ^\nMore? ", "\u00a0\u200b"],
    ],
)
def test_any_continuation_or_none(joint):
    text = joint.join(["accelerate launch", "--mixed_precision=bf16", SCRIPT, *FLAGS])
    assert Config.from_command(text) == Config.from_command(COMMAND, precision="bf16")


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff#!/bin/sh\nset -euo pipefail\npip install -U \\\n --pre peft\naccelerate config default\n{COMMAND}",
        f"%%bash\nwget https://example.org/{SCRIPT}\nchmod +x {SCRIPT}\n{COMMAND}\npython draw.py --seed 3",
        f"Here's the 12\" one:\n```bash\n$ {COMMAND}\n```\nIt takes a while.",
        f"`{COMMAND}`",
        f"!{COMMAND}",
        f"%run examples/{SCRIPT} {ARGUMENTS}",
        f"./{SCRIPT} {ARGUMENTS}",
        f"(env) me@box:~/work$ CUDA_VISIBLE_DEVICES=0 python3 -u {SCRIPT} {ARGUMENTS}",
        f"PS C:\\My Work> & python.exe .\\examples\\{SCRIPT} {ARGUMENTS}",
        f"C:\\work>{COMMAND}",
        f"cd examples && nohup {COMMAND} > log.txt 2>&1 &",
        f"{COMMAND} \\\n  > log.txt",
        f"{COMMAND} 2>&1 | tee --append log.txt",
        f"{COMMAND} \\",
        COMMAND.replace("--rank", "\u2014rank").replace("--center", "\u2013center"),
        COMMAND.replace("--center_crop", "--cent"),
        f'export A="base" export B=pics {COMMAND.replace("base", "$A").replace("pics", "$B")}',
        f'MORE="--center_crop --rank 8"\npython {SCRIPT} {FLAGS[0]} {FLAGS[1]} $MORE',
    ],
)
def test_what_surrounds_a_command_changes_nothing(text):
    config = Config.from_command(text)
    assert (config.model, config.data, config.crop, config.rank, config.seed) == ("base", "pics", "center", 8, 0)


@pytest.mark.parametrize(
    ("assignment", "use"),
    [
        ('export OUT="my runs/a"', "$OUT"),
        ("A=my\\ runs; OUT=$A/a", '"${OUT}"'),
        ("set OUT=my runs/a", "%out%"),
        ('set "OUT=my runs/a"', '"%OUT%"'),
        ("%env OUT=my runs/a", "$OUT"),
        ('$env:OUT = "my runs/a"', "$env:OUT"),
        ('$top = "my runs"\n$out = "$top/a"', "$out"),
        ("OUT = 'my runs/a'  # where", "{OUT}"),
        ("top = \"my runs\"\nOUT=f'{top}/a'", '"{OUT}"'),
        ('os.environ["OUT"] = "my runs/a"', "$OUT"),
        ("", "${NOT_SET:-my runs}/a"),
        ("", "${NOT_SET:-${FROM_OUTSIDE}}/a"),
        ("", "$FROM_OUTSIDE/a"),
    ],
)
def test_variables(assignment, use, monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", "my runs")
    monkeypatch.setenv("OUT", "the text outranks this")
    assert Config.from_command(f"{assignment}\n{COMMAND} --output_dir={use}").output == "my runs/a"


@pytest.mark.parametrize("here", ["`pwd`", "$(pwd)", "$PWD", '"${PWD}"', "%CD%"])
def test_the_working_directory(here, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Config.from_command(f"{COMMAND} --output_dir={here}/run").output == f"{tmp_path}/run"


@pytest.mark.parametrize("form", ["$(touch {})", "`touch {}`", '"run-$(touch {})"'])
def test_no_other_command_is_run(form, tmp_path):
    message = refusal(f"OUT={form.format(tmp_path / 'ran')}\n{COMMAND} --output_dir=$OUT")
    assert "--output_dir" in message and "no shell" in message
    assert not (tmp_path / "ran").exists()


def test_a_computed_python_variable_is_refused():
    assert "OUT" in refusal(f'OUT = "runs/" + name + "-1"\n!{COMMAND} --output_dir={{OUT}}')


@pytest.mark.parametrize("use", ["$NOT_SET", "${NOT_SET}", "%NOT_SET%", "$env:NOT_SET", '"{NOT_SET}"', "$VIA"])
def test_an_unset_variable_is_named_only_if_it_is_needed(use):
    text = f"VIA=$NOT_SET/a\n{COMMAND} --logging_dir=$NO_LOGS --output_dir={use}"
    assert (
        refusal(text) == "--output_dir uses the variable NOT_SET, which is not set. Put NOT_SET=... above the command."
    )
    assert Config.from_command(text, output="mine").output == "mine"


@pytest.mark.parametrize(
    ("typed", "prompt"),
    [
        ('"toy #1, 50% off, 100%wool% for $5 in {soft} light; a & b > c"', None),
        ("'$HOME `pwd` %PATH%'", None),
        ('"a sign that says \u201chi\u201d in red"', None),
        ("\u201ca dog\u2019s toy\u201d", None),
        ("\u2018the dogs\u2019 owner\u2019s toy\u2019", None),
        ('"a dog\u201d', None),
        ("'a dog's toy'", None),
        ('"a toy \u2014 red -- old"', None),
        ("'a dog'\\''s toy'", "a dog's toy"),
        ('"a \\"big\\" \\$toy"', 'a "big" $toy'),
        ('"a long \\\nprompt"', "a long prompt"),
    ],
)
def test_prompts_survive(typed, prompt):
    config = Config.from_command(f'{COMMAND} --instance_prompt={typed} --output_dir="run"')
    assert (config.prompt, config.output) == (prompt or typed[1:-1], "run")


@pytest.mark.parametrize("path", ["C:\\new\\toys", '"D:\\my toys\\"', ".\\runs\\", "runs\\a", "\\\\nas\\share"])
def test_windows_paths_keep_their_backslashes(path):
    for text in (f"{COMMAND} --output_dir={path} ^\n --seed=1", f"set O={path}\n{COMMAND} --output_dir %O% --seed=1"):
        config = Config.from_command(text)
        assert (config.output, config.seed) == (path.strip('"'), 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"{COMMAND}\n{COMMAND}", "2 training commands"),
        (f"{COMMAND} \\\n{COMMAND}", "2 training commands"),
        (ARGUMENTS, "no training command"),
        ("", "no training command"),
        (None, "not a NoneType"),
        (f"python mine.py {ARGUMENTS}", "mine.py"),
        (f"python $NOT_SET {ARGUMENTS}", "NOT_SET"),
        (f"{COMMAND}\n...\n--seed=1", "line 3 are cut off from the command by line 2"),
        (f"{COMMAND} --instance_prompt a toy", "stray word after the value of --instance_prompt"),
        (f'{COMMAND} --instance_prompt="a toy\n--output_dir="run"', "--instance_prompt has a quote"),
        (f'{COMMAND} --logging_dir="logs --seed=1', "--logging_dir has a quote"),
        (f'{COMMAND} --logging_dir="logs --seed=1"', "--logging_dir has another flag"),
        (f"{COMMAND} --scale_lr=False", "takes no value"),
        (f"{COMMAND} --seed", "--seed has no value"),
        (f"{COMMAND} --adam_beta=0.5", "--adam_beta1, --adam_beta2"),
        (f"{COMMAND} --learning-rate=1", "Did you mean '--learning_rate'"),
        (f"accelerate launch --seed=1 {SCRIPT} {ARGUMENTS}", "--seed stands before"),
    ],
)
def test_text_that_cannot_be_read(text, complaint):
    assert complaint in refusal(text)


@pytest.mark.parametrize("flag", [f"--hub_token={TOKEN}", f"--hub_t {TOKEN}", "--hub_token=$HF_TOKEN", "--hub_token"])
def test_a_token_is_not_stored(flag, capsys):
    config = Config.from_command(f"{COMMAND} {flag}")
    printed = capsys.readouterr().out
    assert "--hub_token" in printed and TOKEN not in printed
    assert config == Config.from_command(COMMAND)


@pytest.mark.parametrize("token", [TOKEN, "plainsecret"])
@pytest.mark.parametrize(
    "mistake",
    [
        "--hub_tokn={}",
        "--hub_token{}",
        "--hub_token= {}",
        "--push_to_hub {}",
        '--hub_token="{}',
        '--instance_prompt="a toy --hub_token={}"',
        "--output_dir=$HF_TOKEN",
        "--output_dir=runs/$COPY",
        "--seed={}",
        "--hub_token={0} --instance_prompt={0}",
        "--hub_token={0} --resume_from_checkpoint={0}",
    ],
)
def test_a_token_stays_out_of_errors(mistake, token, capsys):
    with pytest.raises(Error) as caught:
        Config.from_command(f"HF_TOKEN={token}\nCOPY=$HF_TOKEN\n{COMMAND} {mistake.format(token)}")
    assert caught.value.__context__ is None
    assert token not in "".join(traceback.format_exception(caught.value)) + capsys.readouterr().out


def test_a_token_is_known_by_its_look_and_a_trigger_word_is_not_one():
    assert "access token" in refusal(f"{COMMAND} --output_dir={TOKEN}")
    config = Config.from_command(f'TOKEN=sks\n{COMMAND} --instance_prompt="a $TOKEN toy" --output_dir=hf_checkpoints')
    assert (config.prompt, config.output) == ("a sks toy", "hf_checkpoints")


@pytest.mark.parametrize("code", ["N = 1\nN += 2", "N=1\nN+=2", "N = 1\nif False:\n    N = 5"])
def test_a_variable_that_code_changes_is_refused(code):
    assert "N, which is computed by code" in refusal(f"{code}\n!{COMMAND} --max_train_steps=$N")


def test_braces_that_stay_in_a_prompt_are_pointed_out(capsys):
    assert Config.from_command(f'{COMMAND} --instance_prompt="a {{name}} toy"').prompt == "a {name} toy"
    assert "A prompt has braces" in capsys.readouterr().out
