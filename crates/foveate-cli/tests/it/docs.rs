//! The commands in the docs. CONTRIBUTING.md states the rules that this follows.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use clap::error::ErrorKind;

use crate::client::Server;
use crate::support::TestDirectory;

/// The flags that make each command quick.
const SHORTER: [(&str, &[[&str; 2]]); 3] = [
    ("shapes", &[["--size", "64"]]),
    ("train", &[["--size", "64"], ["--epochs", "1"]]),
    ("serve", &[["--port", "0"]]),
];
/// The block after this comment is only parsed.
const NOT_RUN: &str = "<!-- not run -->";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The arguments that a line of shell gives to `foveate`, if it calls that.
fn call(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(line)?;
    let mut words = words.iter().map(String::as_str).skip_while(|word| word.contains('=')).peekable();
    let program = match *words.peek()? {
        "foveate" | "mpirun" | "mpiexec" | "srun" => "foveate",
        "cargo" if line.starts_with("cargo run") => "--",
        _ => return None,
    };
    words.find(|word| *word == program)?;
    let is_argument = |word: &&str| !word.trim_start_matches('2').starts_with(['>', '<', '|', '&', ';']);
    Some(words.take_while(is_argument).map(String::from).collect())
}

/// The calls in a page's blocks of this language, without those that follow `except`.
fn calls(page: &str, language: &str, except: Option<&str>) -> Vec<Vec<String>> {
    let page = page.replace("\r\n", "\n").replace("\\\n", " ");
    let parts: Vec<_> = page.split("```").collect();
    let is_selected = |pair: &&[&str; 2]| {
        pair[1].starts_with(language) && except.is_none_or(|mark| !pair[0].trim_end().ends_with(mark))
    };
    parts
        .as_chunks::<2>()
        .0
        .iter()
        .filter(is_selected)
        .flat_map(|pair| pair[1].lines())
        .filter_map(call)
        .collect()
}

fn shortened(mut call: Vec<String>) -> Vec<String> {
    let flags = SHORTER.iter().find(|(command, _)| *command == call[0]).map_or(&[][..], |(_, flags)| flags);
    for &[flag, value] in flags {
        match call.iter().position(|word| word == flag) {
            Some(at) => call[at + 1] = value.into(),
            None => call.extend([flag.into(), value.into()]),
        }
    }
    call
}

fn run_page(name: &str) {
    let directory = TestDirectory::new(1);
    fs::create_dir(directory.path("samples")).unwrap();
    for file in fs::read_dir(root().join("samples")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), directory.path("samples").join(file.file_name())).unwrap();
    }
    let calls = calls(&fs::read_to_string(root().join(name)).unwrap(), "sh", Some(NOT_RUN));
    assert!(calls.iter().any(|call| call[0] == "train"), "{name}: {calls:?}");
    for call in calls.into_iter().map(shortened) {
        let mut command = directory.command("");
        if call[0] == "serve" {
            let server = Server::start(command.args(&call).stderr(Stdio::null()));
            server.ask("POST /detect", &directory.read("samples/cat.jpg")).json();
        } else {
            let output = command.args(&call).output().unwrap();
            assert!(output.status.success(), "{name}: {call:?}\n{}", String::from_utf8_lossy(&output.stderr));
        }
    }
}

#[test]
fn the_readme_runs() {
    run_page("README.md");
}

#[test]
fn the_tutorial_runs() {
    run_page("docs/tutorial.md");
}

#[test]
fn every_command_in_every_page_parses() {
    let pages = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        pages.filter(|path| path.extension() == Some("md".as_ref())).chain([root().join("README.md")]);
    let (mut count, mut faults) = (0, Vec::new());
    for path in pages {
        let page = fs::read_to_string(&path).unwrap();
        // In a sentence, a command may lack its arguments, or have names in capitals for them.
        let is_literal = |span: &&str| !span.contains(|letter: char| letter.is_uppercase() || letter == '…');
        let spans = page.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
        let mentions = spans.filter(is_literal).filter_map(call).filter(|call| !call.is_empty());
        let lines = calls(&page, "", None).into_iter().map(|call| (call, true));
        for (call, is_whole) in lines.chain(mentions.map(|call| (call, false))) {
            count += 1;
            let Err(error) = foveate_cli::parser().no_binary_name(true).try_get_matches_from(&call) else {
                continue;
            };
            let is_partial = error.kind() == ErrorKind::MissingRequiredArgument
                || error.to_string().contains("a value is required");
            if error.use_stderr() && (is_whole || !is_partial) {
                faults.push(format!("{}: foveate {}\n{error}", path.display(), call.join(" ")));
            }
        }
    }
    assert!(count > 50 && faults.is_empty(), "of {count}:\n{}", faults.join("\n"));
}

#[test]
fn calls_are_read_as_a_shell_reads_them() {
    let page = "```sh\nA=1 mpirun -n 2 foveate train 'a b' \\\n  --epochs 9 > log  # it's long\npip install foveate\n```\n\
                <!-- not run -->\n```sh\ncargo run --release -- info\n```";
    assert_eq!(calls(page, "sh", None), [vec!["train", "a b", "--epochs", "9"], vec!["info"]]);
    let run: Vec<_> = calls(page, "sh", Some(NOT_RUN)).into_iter().map(shortened).collect();
    assert_eq!(run, [["train", "a b", "--epochs", "1", "--size", "64"]]);
}
