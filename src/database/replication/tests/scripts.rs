//! Runs the operator's shell scripts on a temporary directory that simulates a volume.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

const INSPECT_SCRIPT: &str = include_str!("../scripts/inspect.sh");
const STAGING_SCRIPT: &str = include_str!("../scripts/staging.sh");

fn write_files(directory: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

/// Returns every file under `directory`, except those in the staging directory.
fn read_files(directory: &Path) -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_file() {
            files.insert(path.clone(), fs::read_to_string(path).unwrap());
        } else if !path.ends_with(".pennant-restore") {
            files.extend(read_files(&path));
        }
    }
    files
}

fn run_script(script: &str, root: &TempDir, arguments: &[&str]) -> Output {
    let mut command = Command::new("sh");
    command
        .args(["-c", script, "sh"])
        .arg(root.path())
        .args(arguments)
        .env("KB_POD_NAME", "db-1")
        .output()
        .unwrap()
}

#[test]
fn inspect_script_distinguishes_data_from_startup_files() {
    let sentinel = "port 26379\nsentinel monitor db db-2.db-headless.a.svc 6379 2\nsentinel \
                    config-epoch db 7\n";
    let history = [
        ("pgdata/pg_wal/00000009.history", "1"),
        ("pgdata/pg_wal/0000000A.history", "1"),
    ];
    for (files, expected) in [
        (
            &[
                ("lock", ""),
                ("lost+found/1", "x"),
                ("pgdata.new/PG_VERSION", "15"),
            ][..],
            "empty",
        ),
        (&[("lock", ""), ("a/b c/d", "x")], "data"),
        (
            &[("pgdata/PG_VERSION", "15"), history[0], history[1]],
            "data 10 db-1",
        ),
        (
            &[("pgdata/PG_VERSION", "15"), ("pgdata/standby.signal", "")],
            "data 0",
        ),
        (&[("sentinel.conf", sentinel)], "data 7 db-2"),
        (&[("etcd/member/wal/0.wal", "x")], "data 0"),
    ] {
        let root = TempDir::new().unwrap();
        write_files(&root.path().join("data"), files);
        let output = run_script(INSPECT_SCRIPT, &root, &["/dev/stdout"]);
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).trim(),
            expected,
            "{output:?}"
        );
    }
}

#[test]
fn staging_script_reverts_install_interrupted_at_any_rename() {
    let interrupt_at = |limit| {
        format!(
            "n=0; mv() {{ [ $((n += 1)) -le {limit} ] && command mv \"$@\"; }}\n{STAGING_SCRIPT}"
        )
    };
    let mut interruption_count = 0;
    for limit in 0..9 {
        let root = TempDir::new().unwrap();
        let volume = root.path().join("data");
        write_files(
            &volume,
            &[
                ("log/1", "old"),
                (".state", "kept"),
                ("set-aside-1/a", "kept"),
            ],
        );
        let before = read_files(&volume);
        assert!(
            run_script(STAGING_SCRIPT, &root, &["prepare"])
                .status
                .success()
        );
        write_files(
            &volume.join(".pennant-restore/new"),
            &[("log/2", "new"), ("extra", "new")],
        );

        if run_script(&interrupt_at(limit), &root, &["install"])
            .status
            .success()
        {
            assert!(
                run_script(STAGING_SCRIPT, &root, &["install"])
                    .status
                    .success()
            );
            let expected =
                [".state", "extra", "log/2", "set-aside-1/a"].map(|name| volume.join(name));
            assert_eq!(
                read_files(&volume).into_keys().collect::<Vec<_>>(),
                expected
            );
        } else {
            interruption_count += 1;
        }
        run_script(&interrupt_at(1), &root, &["revert"]);
        assert!(
            run_script(STAGING_SCRIPT, &root, &["revert"])
                .status
                .success()
        );
        assert_eq!(
            read_files(&volume),
            before,
            "interrupted after {limit} renames"
        );
    }
    assert_eq!(interruption_count, 7);
}

#[test]
fn staging_script_rejects_install_after_failed_restore_command() {
    let root = TempDir::new().unwrap();
    write_files(&root.path().join("data"), &[("log/1", "old")]);
    assert!(
        run_script(STAGING_SCRIPT, &root, &["prepare"])
            .status
            .success()
    );
    assert_eq!(
        run_script(STAGING_SCRIPT, &root, &["run", "sh", "-c", "exit 3"])
            .status
            .code(),
        Some(3)
    );
    assert!(
        !run_script(STAGING_SCRIPT, &root, &["install"])
            .status
            .success()
    );
    assert_eq!(read_files(root.path()).len(), 1);
}
