//! The tree has layers: each crate knows only what it should, and no crate's top-level modules form a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// For each top-level module, the others that it names. `lib` stands for what the crate's root defines.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Each crate, with the crates of Iris that it may use.
const LAYERS: &[(&str, &[&str])] = &[
    ("base", &[]),
    ("ir", &["base"]),
    ("compiler", &["base", "ir"]),
    ("macros", &[]),
    ("observe", &["base", "ir", "compiler"]),
    ("race", &["base", "ir", "observe"]),
    ("lang", &["base", "ir", "compiler", "macros", "observe", "race"]),
    ("world", &["base", "ir", "observe"]),
    ("device", &["base", "ir", "compiler", "observe", "race", "lang"]),
    ("runtime", &["base", "ir", "compiler", "macros", "observe", "race", "lang", "world", "device"]),
    ("kernels", &["runtime"]),
];

fn crate_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("iris-{name}"))
}

#[test]
fn each_crate_uses_only_the_layers_that_it_may() {
    let folders = fs::read_dir(env!("CARGO_MANIFEST_DIR")).unwrap().map(|entry| entry.unwrap().file_name());
    let found: BTreeSet<_> =
        folders.filter_map(|name| Some(name.to_str()?.strip_prefix("iris-")?.to_owned())).collect();
    assert_eq!(
        found,
        LAYERS.iter().map(|(name, _)| name.to_string()).collect(),
        "each crate needs a place in LAYERS"
    );

    for (name, allowed) in LAYERS {
        let manifest = fs::read_to_string(crate_folder(name).join("Cargo.toml")).unwrap();
        let dependencies = manifest.split("\n[").find(|table| table.starts_with("dependencies]")).unwrap();
        for used in
            dependencies.lines().filter_map(|line| line.strip_prefix("iris-")?.split(['.', ' ']).next())
        {
            assert!(allowed.contains(&used), "iris-{name} must not use iris-{used}");
        }
    }
}

#[test]
fn no_crate_has_a_circle_of_top_level_modules() {
    let circles = LAYERS.iter().filter_map(|(name, _)| {
        let circle = find_circle(&graph_of(&crate_folder(name).join("src")))?;
        Some(format!("iris-{name}: {}", circle.join(" -> ")))
    });
    assert_eq!(circles.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let circle = |a: &str, b: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("b")).unwrap();
        let root = "mod a; mod b; pub use a::{A, Other as Renamed}; use std::fmt; struct Root;";
        for (file, text) in [("lib.rs", root), ("a.rs", a), ("b/mod.rs", "mod inner;"), ("b/inner.rs", b)] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        find_circle(&graph_of(folder.path())).map(|circle| circle.join(" "))
    };
    for back in [
        "use crate::a::A;",
        "use crate::{fmt, Renamed};",
        "fn f() { println!(\"{}\", crate::A) }",
        "use super::super::a;",
        "mod deep { use super::super::super::A; }",
    ] {
        assert_eq!(circle("use super::b::B;", back).as_deref(), Some("a b a"), "{back}");
    }
    assert_eq!(circle("use crate::Root;", "").as_deref(), Some("a lib a"));
    for harmless in ["use super::a;", "use crate::fmt;", "#[cfg(test)] mod tests { use crate::A; }"] {
        assert_eq!(circle("use super::b::B;", harmless), None, "{harmless}");
    }
}

fn graph_of(source: &Path) -> Graph {
    let files = rust_files(source);
    let steps = |file: &Path| -> Vec<String> {
        let path = file.strip_prefix(source).unwrap().with_extension("");
        path.iter().map(|step| step.to_str().unwrap().into()).filter(|step| step != "mod").collect()
    };
    let modules: BTreeSet<_> = files.iter().map(|file| steps(file).remove(0)).collect();
    let homes = homes_of_root_names(&source.join("lib.rs"), &modules);

    let mut graph = Graph::new();
    for file in files.iter().filter(|file| !file.ends_with("lib.rs") && !file.ends_with("tests.rs")) {
        let (steps, mut names) = (steps(file), Vec::new());
        collect_root_names(fs::read_to_string(file).unwrap().parse().unwrap(), steps.len(), &mut names);
        let used = names.iter().filter_map(|name| modules.get(name).or(homes.get(name)));
        graph.entry(steps[0].clone()).or_default().extend(used.filter(|used| **used != steps[0]).cloned());
    }
    // The root declares every module, so a module that uses what the root defines closes a circle.
    graph.insert("lib".into(), graph.keys().cloned().collect());
    graph
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The module that each name of the crate's root comes from. Names from other crates have none.
fn homes_of_root_names(root: &Path, modules: &BTreeSet<String>) -> BTreeMap<String, String> {
    fn imports(tree: &syn::UseTree, home: Option<&syn::Ident>) -> Vec<(String, String)> {
        let import = |name: &syn::Ident| vec![(name.to_string(), home.unwrap_or(name).to_string())];
        match tree {
            syn::UseTree::Path(path) if path.ident == "crate" || path.ident == "self" => {
                imports(&path.tree, home)
            }
            syn::UseTree::Path(path) => imports(&path.tree, home.or(Some(&path.ident))),
            syn::UseTree::Group(group) => group.items.iter().flat_map(|tree| imports(tree, home)).collect(),
            syn::UseTree::Name(name) => import(&name.ident),
            syn::UseTree::Rename(rename) => import(&rename.rename),
            syn::UseTree::Glob(_) => Vec::new(),
        }
    }
    let items = syn::parse_file(&fs::read_to_string(root).unwrap()).unwrap().items;
    let homes = items.iter().flat_map(|item| match item {
        syn::Item::Use(item) => imports(&item.tree, None),
        syn::Item::Struct(syn::ItemStruct { ident, .. })
        | syn::Item::Enum(syn::ItemEnum { ident, .. })
        | syn::Item::Trait(syn::ItemTrait { ident, .. })
        | syn::Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. }) => {
            vec![(ident.to_string(), "lib".into())]
        }
        _ => Vec::new(),
    });
    homes.filter(|(_, home)| modules.contains(home)).collect()
}

/// Collects the name that follows the crate's root in each path of code that is `depth` modules below the root.
/// It reads tokens and not syntax, so that it also sees the arguments of macros.
fn collect_root_names(code: TokenStream, depth: usize, names: &mut Vec<String>) {
    let tokens: Vec<_> = code.into_iter().collect();
    let (mut at, mut supers) = (0, 0);
    while let Some(token) = tokens.get(at) {
        let follows = |back: usize, text: &str| at >= back && is(&tokens[at - back], text);
        let starts_path = tokens.get(at + 1).is_some_and(|next| is(next, ":"));
        if is(token, "super") {
            supers = if follows(3, "super") { supers + 1 } else { 1 };
        }
        // `$crate` names what a macro's expansion uses, wherever that is expanded.
        if starts_path && (is(token, "crate") && !follows(1, "$") || is(token, "super") && supers == depth) {
            let next = match &tokens[at + 3] {
                TokenTree::Group(group) => group.stream().into_iter().collect(),
                name => vec![name.clone()],
            };
            names.extend(
                next.split(|token| is(token, ",")).filter_map(|path| Some(path.first()?.to_string())),
            );
        }
        match token {
            TokenTree::Group(group)
                if follows(1, "#") && group.stream().to_string().replace(' ', "") == "cfg(test)" =>
            {
                at += tokens[at..].iter().position(ends_item).unwrap_or(0);
            }
            TokenTree::Group(group) => {
                collect_root_names(group.stream(), depth + usize::from(follows(2, "mod")), names)
            }
            _ => {}
        }
        at += 1;
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn ends_item(token: &TokenTree) -> bool {
    is(token, ";") || matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

/// One circle, with its first module again at its end.
fn find_circle(graph: &Graph) -> Option<Vec<String>> {
    fn search<'a>(
        graph: &'a Graph,
        path: &[&'a String],
        cleared: &mut BTreeSet<&'a String>,
    ) -> Option<Vec<String>> {
        let (&last, before) = path.split_last()?;
        if let Some(start) = before.iter().position(|module| *module == last) {
            return Some(path[start..].iter().map(|module| module.to_string()).collect());
        }
        let mut next = graph.get(last).filter(|_| !cleared.contains(last))?.iter();
        let circle = next.find_map(|next| search(graph, &[path, &[next]].concat(), cleared));
        cleared.insert(last);
        circle
    }
    let mut cleared = BTreeSet::new();
    graph.keys().find_map(|module| search(graph, &[module], &mut cleared))
}
