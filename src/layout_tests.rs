//! Checks the import rules of docs/architecture.md against every source file, tests included.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use walkdir::WalkDir;

type ModulePath = Vec<String>;

/// Each top-level module, and the others that it may import.
const ALLOWED_IMPORTS: [(&str, &[&str]); 12] = [
    ("api", &[]),
    ("manifest", &["api"]),
    ("runtime", &["api"]),
    ("database", &["api", "manifest"]),
    ("application", &["api", "manifest"]),
    ("helm", &["api", "manifest", "runtime", "application"]),
    (
        "propagation",
        &["api", "manifest", "application", "database"],
    ),
    (
        "preview",
        &[
            "api",
            "manifest",
            "application",
            "database",
            "propagation",
            "federation",
        ],
    ),
    ("federation", &["api", "manifest", "propagation"]),
    ("sandbox", &["api", "runtime"]),
    (
        "controller",
        &[
            "api",
            "manifest",
            "runtime",
            "application",
            "helm",
            "database",
            "propagation",
            "federation",
        ],
    ),
    (
        "cli",
        &[
            "api",
            "manifest",
            "runtime",
            "application",
            "helm",
            "database",
            "propagation",
            "preview",
            "sandbox",
            "controller",
        ],
    ),
];

/// A submodule of these may import only the siblings in earlier layers.
const SUBMODULE_LAYERS: [(&str, &[&[&str]]); 3] = [
    ("database", &[&["render"], &["replication"]]),
    (
        "propagation",
        &[
            &["interpreter"],
            &["scheduler"],
            &["overrides"],
            &["plan"],
            &["rollout"],
            &["sync"],
            &["status"],
        ],
    ),
    (
        "controller",
        &[
            &[
                "member",
                "database",
                "webhook",
                "agent",
                "gateway",
                "federation",
            ],
            &["hub"],
        ],
    ),
];

fn is_import_allowed(importer: &[String], imported: &[String]) -> bool {
    let (Some(source), Some(target)) = (importer.first(), imported.first()) else {
        return true;
    };
    if source != target {
        return ALLOWED_IMPORTS
            .iter()
            .any(|(name, allowed)| name == source && allowed.contains(&target.as_str()));
    }
    let layers = SUBMODULE_LAYERS.iter().find(|(name, _)| name == source);
    let (Some((_, layers)), Some(source)) = (layers, importer.get(1)) else {
        return true;
    };
    // An import of the parent would give access to every sibling.
    let Some(target) = imported.get(1) else {
        return false;
    };
    let find_layer = |name: &str| layers.iter().position(|layer| layer.contains(&name));
    source == target || find_layer(target).is_some_and(|layer| Some(layer) < find_layer(source))
}

/// Resolves the path or `use` tree at the start of `tokens`, relative to `prefix`.
fn resolve_use_tree(tokens: &[TokenTree], mut prefix: ModulePath) -> Vec<ModulePath> {
    for token in tokens {
        match token {
            TokenTree::Ident(name) if name == "crate" => prefix.clear(),
            TokenTree::Ident(name) if name == "super" => drop(prefix.pop()),
            TokenTree::Ident(name) if name == "self" => {}
            TokenTree::Ident(name) if name != "as" => prefix.push(name.to_string()),
            TokenTree::Punct(_) if is_punctuation(token, ':') => {}
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                let items: Vec<TokenTree> = group.stream().into_iter().collect();
                return items
                    .split(|token| is_punctuation(token, ','))
                    .filter(|item| !item.is_empty())
                    .flat_map(|item| resolve_use_tree(item, prefix.clone()))
                    .collect();
            }
            _ => break,
        }
    }
    vec![prefix]
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == character)
}

/// Returns the absolute form of every path in `stream` that starts with `crate` or `super`.
fn list_imports(stream: TokenStream, module: &[String]) -> Vec<ModulePath> {
    let tokens: Vec<TokenTree> = stream.into_iter().collect();
    let mut imports = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match (&tokens[..index], token) {
            ([.., TokenTree::Ident(keyword), name], TokenTree::Group(body)) if keyword == "mod" => {
                let inline_module = [module, &[name.to_string()]].concat();
                imports.extend(list_imports(body.stream(), &inline_module));
            }
            (_, TokenTree::Group(group)) => imports.extend(list_imports(group.stream(), module)),
            ([.., TokenTree::Ident(previous), _, colon], _)
                if previous == "super" && is_punctuation(colon, ':') => {}
            (_, TokenTree::Ident(name))
                if (name == "crate" || name == "super")
                    && tokens
                        .get(index + 1)
                        .is_some_and(|next| is_punctuation(next, ':')) =>
            {
                imports.extend(resolve_use_tree(&tokens[index..], module.to_vec()));
            }
            _ => {}
        }
    }
    imports
}

/// Returns the forbidden imports in `source`, the text of the file at `relative_path` in `src`.
fn find_forbidden_imports(relative_path: &Path, source: &str) -> Vec<String> {
    let module: ModulePath = relative_path
        .with_extension("")
        .iter()
        .map(|segment| segment.to_string_lossy().into_owned())
        .collect();
    list_imports(source.parse().unwrap(), &module)
        .into_iter()
        .filter(|imported| !is_import_allowed(&module, imported))
        .map(|imported| imported.join("::"))
        .collect()
}

#[test]
fn source_files_follow_import_rules() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let crate_level_files = ["lib.rs", "main.rs", "fuzz.rs", "layout_tests.rs"];
    let mut violations = Vec::new();
    let mut file_count = 0;
    for entry in WalkDir::new(&source_directory) {
        let path = entry.unwrap().into_path();
        let relative_path = path.strip_prefix(&source_directory).unwrap();
        let is_crate_level = crate_level_files.map(Path::new).contains(&relative_path);
        if is_crate_level || path.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let is_in_known_module = ALLOWED_IMPORTS
            .iter()
            .any(|(name, _)| relative_path.with_extension("").starts_with(name));
        assert!(is_in_known_module, "{} has no import rule", path.display());
        for imported in find_forbidden_imports(relative_path, &fs::read_to_string(&path).unwrap()) {
            violations.push(format!("{} imports {imported}", relative_path.display()));
        }
        file_count += 1;
    }
    assert!(file_count > 100, "read only {file_count} files");
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn import_check_detects_each_form_of_import() {
    let cases: [(&str, &str, &[&str]); 8] = [
        (
            "api/a.rs",
            "use crate::{api::b, cli::{self, C}};",
            &["cli", "cli::C"],
        ),
        (
            "api/a.rs",
            "fn f() { m!(crate::cli::run()) }",
            &["cli::run"],
        ),
        ("api.rs", "use super::manifest as m;", &["manifest"]),
        (
            "api.rs",
            "// crate::cli\npub(crate) mod tests { use super::*; }",
            &[],
        ),
        (
            "propagation/plan/a.rs",
            "use super::super::{overrides, sync};",
            &["propagation::sync"],
        ),
        (
            "propagation/plan.rs",
            "use crate::propagation;",
            &["propagation"],
        ),
        (
            "controller/member.rs",
            "use super::database;",
            &["controller::database"],
        ),
        ("controller/hub.rs", "use super::member;", &[]),
    ];
    for (path, source, expected) in cases {
        assert_eq!(
            find_forbidden_imports(Path::new(path), source),
            expected,
            "{source}"
        );
    }
}
