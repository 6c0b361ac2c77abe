//! Reads the workspace's sources, and fails on an import cycle between sibling modules at any depth.
//!
//! A module includes its descendants, so a parent and its children may import each other. Re-exports are followed to
//! the module that defines the item. Test code is skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The crates that are checked.
const CRATES: &[&str] = &[
    "foveate",
    "foveate-cli",
    "foveate-py",
    "foveate-server",
    "foveate-eval",
    "foveate-data",
    "foveate-cpu",
    "foveate-cuda",
    "foveate-engine",
];

type ModulePath = Vec<String>;
/// For each module, the absolute paths that it names.
type Imports = BTreeMap<ModulePath, Vec<ModulePath>>;
type Edges = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// The source of each module under `directory`, which holds the children of `parent`.
fn read_modules(directory: &Path, parent: &[String]) -> Vec<(ModulePath, String)> {
    let mut modules = Vec::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = match name {
            "tests" | "main" => continue,
            "lib" | "mod" => parent.to_vec(),
            _ => [parent, &[name.to_owned()]].concat(),
        };
        if path.is_dir() {
            modules.extend(read_modules(&path, &module));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.push((module, std::fs::read_to_string(&path).unwrap()));
        }
    }
    modules
}

/// Identifiers, `::` and single punctuation characters, without comments or an inline test module.
fn tokenize(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    for line in source.lines().take_while(|line| !line.ends_with("mod tests {")) {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with("//")) {
            let length = match rest.find(|c: char| !c.is_alphanumeric() && c != '_') {
                Some(0) if rest.starts_with("::") => 2,
                Some(0) => first.len_utf8(),
                end => end.unwrap_or(rest.len()),
            };
            tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

/// Consumes one path or use tree that is relative to `prefix`, and appends its absolute paths to `paths`.
fn parse_tree(tokens: &mut &[&str], mut prefix: ModulePath, paths: &mut Vec<ModulePath>) {
    while let Some(&token) = tokens.split_off_first() {
        match token {
            "{" => {
                while tokens[0] != "}" {
                    parse_tree(tokens, prefix.clone(), paths);
                    let end = tokens.iter().position(|token| [",", "}"].contains(token)).unwrap();
                    *tokens = &tokens[end + usize::from(tokens[end] == ",")..];
                }
                *tokens = &tokens[1..];
                return;
            }
            "crate" => prefix.clear(),
            "super" => drop(prefix.pop()),
            "self" => {}
            name => prefix.push(name.into()),
        }
        let Some(rest) = tokens.strip_prefix(&["::"]) else { break };
        *tokens = rest;
    }
    paths.push(prefix);
}

fn list_imports(module: &[String], source: &str) -> Vec<ModulePath> {
    let (tokens, mut paths) = (tokenize(source), Vec::new());
    let mut rest = tokens.as_slice();
    loop {
        match rest {
            [] => return paths,
            ["use", ..] => {
                rest = &rest[1..];
                parse_tree(&mut rest, module.to_vec(), &mut paths);
            }
            ["in", "crate" | "super", ..] => rest = &rest[2..],
            ["crate" | "super", "::", ..] => parse_tree(&mut rest, module.to_vec(), &mut paths),
            _ => rest = &rest[1..],
        }
    }
}

/// The module that defines the item at `path`.
fn resolve_module<'a>(imports: &'a Imports, path: &'a [String]) -> &'a [String] {
    let depth = (0..=path.len()).rfind(|&depth| imports.contains_key(&path[..depth])).unwrap();
    let (module, item) = (&path[..depth], path.get(depth));
    // A path into another crate looks like an item of the importing module, with more segments after it.
    let is_reexport = |other: &&ModulePath| {
        other.last() == item && other.len() != depth + 1 && imports.contains_key(&other[..other.len() - 1])
    };
    match item.and_then(|_| imports[module].iter().find(is_reexport)) {
        Some(original) => resolve_module(imports, original),
        None => module,
    }
}

/// Each import between siblings that lies on a cycle, as `from -> to`.
fn find_cyclic_imports(modules: &[(ModulePath, String)]) -> Vec<String> {
    let imports: Imports =
        modules.iter().map(|(module, source)| (module.clone(), list_imports(module, source))).collect();
    let mut edges = Edges::new();
    for (module, paths) in &imports {
        for target in paths.iter().map(|path| resolve_module(&imports, path)) {
            if let Some(depth) = module.iter().zip(target).position(|(own, other)| own != other) {
                edges.entry(module[..=depth].to_vec()).or_default().insert(target[..=depth].to_vec());
            }
        }
    }
    let pairs = edges.iter().flat_map(|(from, targets)| targets.iter().map(move |to| (from, to)));
    pairs
        .filter(|(from, to)| is_reachable(&edges, to, from))
        .map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::")))
        .collect()
}

fn is_reachable(edges: &Edges, start: &ModulePath, goal: &ModulePath) -> bool {
    let (mut stack, mut visited) = (vec![start], BTreeSet::new());
    while let Some(module) = stack.pop() {
        stack.extend(edges.get(module).into_iter().flatten().filter(|&next| visited.insert(next)));
    }
    visited.contains(goal)
}

#[test]
fn no_modules_import_each_other() {
    let mut cycles = Vec::new();
    for name in CRATES {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
        let imports = find_cyclic_imports(&read_modules(&sources, &[]));
        cycles.extend(imports.iter().map(|import| format!("{name}: {import}")));
    }
    assert!(cycles.is_empty(), "these imports lie on cycles:\n{}", cycles.join("\n"));
}

#[test]
fn a_cycle_is_found_through_a_reexport() {
    let modules = [
        ("", "pub use a::{Other, inner::Item};"),
        ("a", "use std::fmt::{self, Display};"),
        ("a inner", "fn run() { super::super::b::run() }"),
        ("b", "use crate::{Item, c::{self, Leaf}};"),
        ("c", "// use crate::b;\nmod tests {\nuse crate::b;\n}"),
    ];
    let modules =
        modules.map(|(path, source)| (path.split_whitespace().map(String::from).collect(), source.into()));
    assert_eq!(find_cyclic_imports(&modules), ["a -> b", "b -> a"]);
}
