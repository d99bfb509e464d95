//! Replaces the restore script of Pennant 0.1.0, which drops each database before loading the dump.
//!
//! A hub upgrade does not update installed definitions, because that would restart their pods.

use serde_json::{Value, json};

use super::escape_script;
use crate::database::replication::ObservedReplicaGroup;
use crate::manifest;

const POSTGRESQL_DEFINITION: &str = include_str!("../../../../policies/databases/postgresql.yaml");
const SCRIPT_PATH: &str = "/scripts/restore.sh";
const UNSAFE_SCRIPT_SHA256: &str =
    "b8cc8951abcd8e71de660ef873f6f92c6b24d0b0765d84ab7bf1cd7df52e9850";
/// Runs the script at `$0`, or the text `$2` if the script's SHA-256 is `$1`.
const SELECT_SCRIPT: &str =
    r#"case $(sha256sum "$0") in "$1 "*) exec bash -c "$2" ;; *) exec "$0" ;; esac"#;

fn get_shipped_script() -> Option<String> {
    let scripts = manifest::parse_yaml(POSTGRESQL_DEFINITION.rsplit("\n---\n").next()?).ok()?;
    scripts["data"]["restore.sh"].as_str().map(str::to_owned)
}

/// Makes `command` run the bundled script instead of the unsafe one. An edited script is unaffected.
pub(crate) fn replace_unsafe_restore(group: &ObservedReplicaGroup, command: &mut Value) {
    if group.spec.engine == "postgresql"
        && *command == json!([SCRIPT_PATH])
        && let Some(script) = get_shipped_script()
    {
        let selector_script = escape_script(SELECT_SCRIPT);
        *command = json!([
            "sh",
            "-c",
            selector_script,
            SCRIPT_PATH,
            UNSAFE_SCRIPT_SHA256,
            escape_script(&script)
        ]);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn get_shipped_script_returns_restore_script() {
        assert!(super::get_shipped_script().unwrap().contains("pg_restore"));
    }
}
