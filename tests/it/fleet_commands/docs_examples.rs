//! Runs the documented commands verbatim against a local fleet.
//!
//! Commands that need real pods run in the lab. `cli::docs_tests` checks that each is covered.

mod tutorial;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use pennant::api::labels::SYSTEM_NAMESPACE;
use pennant::sandbox::executables::{Executable, locate_executable};
use rustix::process::Signal;

use super::local_fleet::LocalFleetFixture;
use super::{assert_contains_all, assert_row, load_quickstart, write_file};
use crate::harness::{
    BackgroundProcess, CommandOutput, CommandRunner, TestServer, create_temp_directory, wait_until,
};

const REPOSITORY_ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read_page(page: &str) -> String {
    let file = if page == "README" {
        "README.md".into()
    } else {
        format!("docs/{page}.md")
    };
    fs::read_to_string(Path::new(REPOSITORY_ROOT).join(file)).unwrap()
}

/// Asserts that `page` contains `command`, and returns it.
#[track_caller]
fn assert_documented<'a>(page: &str, command: &'a str) -> &'a str {
    let matches_command = |line: &str| {
        line.split(" # ")
            .next()
            .unwrap()
            .trim()
            .trim_start_matches("$ ")
            == command
    };
    assert!(
        read_page(page).lines().any(matches_command),
        "page {page} does not contain `{command}`"
    );
    command
}

/// Asserts that `page` contains `command`, and returns its arguments without the executable.
#[track_caller]
pub fn parse_documented_arguments(page: &str, command: &str) -> Vec<String> {
    shlex::split(assert_documented(page, command))
        .unwrap()
        .split_off(1)
}

/// Returns the complete manifests in the YAML blocks of `page`.
fn extract_manifests(page: &str) -> String {
    let text = read_page(page);
    let blocks = text
        .split("```")
        .filter_map(|block| block.strip_prefix("yaml\n"));
    blocks
        .filter(|block| block.starts_with("apiVersion:"))
        .collect::<Vec<_>>()
        .join("---\n")
}

/// A working directory with the shipped policies and the files that the examples refer to.
struct DocsFixture {
    fleet: LocalFleetFixture,
    directory: PathBuf,
}

impl DocsFixture {
    fn new() -> Self {
        let directory = create_temp_directory("reader");
        for (source, destination) in [
            ("policies", "policies"),
            ("policies/overrides", "old"),
            ("policies/overrides", "new"),
        ] {
            Command::new("cp")
                .arg("-R")
                .arg(Path::new(REPOSITORY_ROOT).join(source))
                .arg(directory.join(destination))
                .run_to_completion()
                .expect_success();
        }
        fs::remove_file(directory.join("new/sizes-by-tier.yaml")).unwrap();
        fs::create_dir(directory.join("app")).unwrap();
        write_file(
            &directory,
            "app/shop.yaml",
            &load_quickstart("shop").replace("web:1.0", "web:1.1"),
        );
        write_file(
            &directory,
            "app.yaml",
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: note}}",
        );
        write_file(
            &directory,
            "pool.yaml",
            "{apiVersion: example.com/v1, kind: WorkerPool, metadata: {name: a}, spec: {workers: 9}}",
        );
        fs::create_dir(directory.join("overlay")).unwrap();
        write_file(
            &directory,
            "overlay/kustomization.yaml",
            "configMapGenerator: [{name: built, literals: [a=1]}]",
        );

        let fleet = LocalFleetFixture::new();
        let bin_directory = directory.join(".cargo/bin");
        fs::create_dir_all(&bin_directory).unwrap();
        symlink(env!("CARGO_BIN_EXE_pennant"), bin_directory.join("pennant")).unwrap();
        for (name, executable) in [
            ("kubectl", Executable::Kubectl),
            ("kustomize", Executable::Kustomize),
            ("helm", Executable::Helm),
        ] {
            symlink(
                locate_executable(executable).unwrap(),
                bin_directory.join(name),
            )
            .unwrap();
        }
        fs::create_dir_all(directory.join(".local/share/pennant")).unwrap();
        symlink(
            fleet.get_kubeconfig_path().ancestors().nth(2).unwrap(),
            directory.join(".local/share/pennant/fleet"),
        )
        .unwrap();
        Self { fleet, directory }
    }

    /// Builds a shell command with `~` mapped to `directory`, and member names to the local
    /// fleet's.
    fn build_shell_command(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        for (name, value) in self.fleet.build_command(&[]).get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.env(
            "PATH",
            format!(
                "{}/.cargo/bin:{}",
                self.directory.display(),
                std::env::var("PATH").unwrap()
            ),
        );
        let script = script
            .replace("cargo run --release --", "pennant")
            .replace("~/", "./");
        shell.current_dir(&self.directory).arg("-c").arg(
            script
                .replace("eu-1", "member1")
                .replace("tokyo", "member3"),
        );
        shell
    }

    #[track_caller]
    fn run_example(&self, page: &str, command: &str) -> CommandOutput {
        self.build_shell_command(assert_documented(page, command))
            .run_to_completion()
    }

    #[track_caller]
    fn assert_output_contains(&self, page: &str, command: &str, expected: &str) {
        assert_contains_all(
            &self.run_example(page, command).expect_success(),
            &[expected],
        );
    }

    /// Repeats the idempotent `command` until its output contains `expected`.
    #[track_caller]
    fn wait_for_output(&self, page: &str, command: &str, expected: &str) {
        wait_until(&format!("`{command}` prints {expected:?}"), || {
            match self.run_example(page, command) {
                output if output.exit_code == 0 && output.stdout.contains(expected) => Ok(()),
                output => Err(format!("{output:?}")),
            }
        });
    }

    fn wait_for_namespace_deletion(&self, name: &str) {
        wait_until("the namespace is deleted", || {
            let output = self.fleet.run_pennant(&["get", "ns", name]);
            output.stderr.contains("not found")
        });
    }

    #[track_caller]
    fn assert_diff_contains(&self, page: &str, command: &str, expected: &str) {
        let output = self.run_example(page, command);
        assert!(
            output.exit_code == 1 && output.stdout.contains(expected),
            "{output:?}"
        );
    }
}

#[test]
fn docs_examples_succeed_offline() {
    let fixture = DocsFixture::new();
    fixture.assert_output_contains(
        "preview",
        "pennant render -R -f policies/overrides --cluster berlin",
        "currency: EUR",
    );
    fixture.assert_output_contains(
        "overrides",
        "pennant explain deploy/web -R -f policies/overrides",
        "sizes-by-tier, rule 1",
    );
    fixture.assert_diff_contains(
        "preview",
        "pennant diff -R -f new/ --base old/ -o markdown",
        "replicas: 6",
    );
    let explain = assert_documented("preview", "pennant explain deploy/web -f app/");
    let explained = fixture
        .build_shell_command(&format!(
            "{explain} -f policies/overrides/demo/clusters.yaml"
        ))
        .run_to_completion();
    assert_contains_all(
        &explained.expect_success(),
        &["Claimed by PropagationPolicy shop/all-regions (app/shop.yaml:"],
    );
    let lint = fixture.run_example("preview", "pennant lint -R -f app/ --strict");
    assert!(
        lint.exit_code == 0 && lint.stderr.contains("0 errors, 0 warnings"),
        "{lint:?}"
    );
    fixture.assert_output_contains(
        "custom-kinds",
        "pennant interpret -f policies/custom-kinds --check",
        "ReviseReplica",
    );
    let revise = "pennant interpret -f policies/custom-kinds --operation reviseReplica --desired-file pool.yaml --desired-replica 2";
    fixture.assert_output_contains("custom-kinds", revise, "workers: 2");
}

#[test]
fn docs_examples_succeed_on_local_fleet() {
    let fixture = DocsFixture::new();
    run_quickstart_examples(&fixture);
    tutorial::run_tutorial_examples(&fixture);
    run_membership_examples(&fixture);
    run_database_examples(&fixture);
    fixture.assert_output_contains("README", "pennant down", "stopped 16 processes");
}

fn run_quickstart_examples(fixture: &DocsFixture) {
    let summary = fixture
        .run_example("README", "cargo run --release -- up -f policies/quickstart")
        .expect_success();
    let readme = read_page("README");
    let rows: Vec<_> = readme
        .lines()
        .skip_while(|line| !line.starts_with("MEMBER "))
        .take_while(|line| *line != "```")
        .collect();
    assert!(
        rows.len() > 3,
        "the README does not contain the output of `up`"
    );
    for line in rows.iter().filter(|line| **line != "...") {
        assert_row(
            &summary,
            &line.split_whitespace().collect::<Vec<_>>().join(" "),
        );
    }
    let export = assert_documented(
        "local-fleet",
        "export KUBECONFIG=~/.local/share/pennant/fleet/hub/kubeconfig",
    );
    assert_contains_all(
        &fixture
            .build_shell_command(&format!("{export}; kubectl get members"))
            .run_to_completion()
            .expect_success(),
        &["member3"],
    );
    fixture
        .run_example(
            "local-fleet",
            r#"kill -9 "$(cat ~/.local/share/pennant/fleet/member2/kube-apiserver.pid)""#,
        )
        .expect_success();
    wait_until("member2 refuses connections", || {
        fixture
            .fleet
            .run_pennant(&["get", "ns", "-C", "member2"])
            .stderr
            .contains("refused")
    });
    fixture.wait_for_output("install", "pennant up --example quickstart", "eu-capacity");
    fixture.wait_for_output("README", "pennant status", "deployment/web");
    fixture.wait_for_output(
        "README",
        "pennant explain deployment/web -n shop",
        "eu-capacity, rule 0: 5",
    );
    assert_eq!(
        fixture
            .run_example("README", "pennant diff -f policies/quickstart")
            .expect_success(),
        ""
    );
    fixture.assert_diff_contains(
        "preview",
        "pennant diff -f app/",
        "eu.registry.example/shop/web:1.1",
    );
    fixture.wait_for_output(
        "local-fleet",
        "pennant get deployments -A --operation-scope all",
        "5/5",
    );
    fixture.wait_for_output(
        "commands",
        "pennant get deploy -n shop --operation-scope all",
        "9/2",
    );
    fixture.wait_for_output("commands", "pennant doctor", "errors: 0");
    fixture
        .run_example(
            "commands",
            r#"ln -s "$(command -v pennant)" ~/.cargo/bin/kubectl-pennant"#,
        )
        .expect_success();
    fixture.wait_for_output(
        "commands",
        "kubectl pennant get deploy -A -s members",
        "member3",
    );
    fixture.assert_output_contains(
        "manifests",
        "kustomize build overlay | pennant apply -f -",
        "configmap/built-",
    );

    for page in ["placement", "overrides", "database-operations"] {
        assert_contains_all(
            &fixture
                .build_shell_command("pennant apply --dry-run -f -")
                .run_with_input(extract_manifests(page))
                .expect_success(),
            &["created"],
        );
    }
    fixture
        .build_shell_command("pennant apply -f -")
        .run_with_input(extract_manifests("rollouts").replace("eu-1", "member1"))
        .expect_success();
    fixture.wait_for_output("rollouts", "pennant rollout status web -n shop", "canary");

    // The rollout policy's soak exceeds the timeout, and the override is deleted after the
    // Deployment.
    let other_manifests = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}}\n---\n\
        {apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {name: eu-capacity}}";
    let deleted = fixture
        .build_shell_command("pennant delete -n shop -f -")
        .run_with_input(format!(
            "{}---\n{other_manifests}",
            extract_manifests("rollouts")
        ))
        .expect_success();
    assert_contains_all(&deleted, &["careful deleted", "eu-capacity deleted"]);
    fixture.assert_output_contains(
        "commands",
        "pennant apply -f policies/quickstart",
        "deployment.apps/web created",
    );

    fixture.assert_output_contains(
        "commands",
        "pennant delete deployment web -n shop",
        "deleted",
    );
    fixture.assert_output_contains(
        "commands",
        "pennant apply -f policies/quickstart",
        "deployment.apps/web created",
    );
    fixture
        .run_example(
            "commands",
            "pennant diff -f policies/quickstart -n shop --prune --applyset quickstart",
        )
        .expect_success();
    fixture.assert_output_contains(
        "commands",
        "pennant apply -f policies/quickstart -n shop --prune --applyset quickstart",
        "secret/quickstart created",
    );
    fixture.assert_output_contains(
        "commands",
        "pennant delete -f policies/quickstart",
        "namespace/shop deleted",
    );
    fixture.wait_for_namespace_deletion("shop");
    fixture.wait_for_output("commands", "pennant prune", "member1");
}

fn run_membership_examples(fixture: &DocsFixture) {
    let lisbon = TestServer::start_member("lisbon");
    fs::copy(
        lisbon.get_kubeconfig_path(),
        fixture.directory.join("lisbon.yaml"),
    )
    .unwrap();
    for namespace in ["shop", "blog"] {
        lisbon
            .run_kubectl(&["create", "namespace", namespace])
            .expect_success();
    }
    lisbon
        .run_kubectl(&[
            "create",
            "deployment",
            "web",
            "-n",
            "shop",
            "--image=registry.example/web",
        ])
        .expect_success();
    let join = "pennant join lisbon --cluster-kubeconfig lisbon.yaml --cluster-region eu --labels region=eu,tier=prod";
    fixture.assert_output_contains("commands", join, "lisbon");
    fixture.assert_output_contains(
        "commands",
        "pennant apply -f app.yaml --cluster lisbon,tokyo",
        "configmap/note created",
    );
    lisbon.wait_for_object("ConfigMap", "default", "note", |_| true);
    fixture.assert_output_contains(
        "commands",
        "pennant promote deployment web -n shop -C lisbon --dependencies",
        "web",
    );
    lisbon.wait_for_object("Deployment", "shop", "web", |web| {
        web["metadata"]["labels"]["pennant.dev/hub"].is_string()
    });
    fixture
        .run_example(
            "commands",
            "pennant prune pvc -n shop --clusters lisbon --yes",
        )
        .expect_success();
    fixture.assert_output_contains(
        "commands",
        "pennant unjoin lisbon --cluster-kubeconfig lisbon.yaml",
        "lisbon",
    );
    fixture.wait_for_output(
        "commands",
        "pennant prune --cluster-kubeconfig lisbon.yaml",
        "note",
    );

    let scoped_join = "pennant join lisbon --cluster-kubeconfig lisbon.yaml --namespaces shop,blog --kinds deploy,svc,cm,secret";
    fixture.assert_output_contains("access", scoped_join, "lisbon");
    for grant in [
        "kubectl create clusterrole access-lisbon --verb get --resource clusters.cluster.karmada.io --resource-name lisbon",
        "kubectl create role access-lisbon -n karmada-cluster --verb get --resource secrets --resource-name lisbon",
    ] {
        fixture.assert_output_contains("access", grant, "created");
    }
    fixture
        .run_example(
            "commands",
            "pennant unjoin lisbon --cluster-kubeconfig lisbon.yaml",
        )
        .expect_success();
    run_hub_examples(fixture, &lisbon);
}

/// Uses `server`, which runs no pods, as the host cluster and then as an external API server.
fn run_hub_examples(fixture: &DocsFixture, server: &TestServer) {
    for file in ["host.yaml", "mine.yaml", "hub.yaml", "new.yaml"] {
        fs::copy(server.get_kubeconfig_path(), fixture.directory.join(file)).unwrap();
    }
    let init = "pennant init --kubeconfig host.yaml --image registry.example/pennant:0.2.0 --hub-kubeconfig mine.yaml";
    let installed = fixture
        .build_shell_command(&format!("{} --no-wait", assert_documented("install", init)))
        .run_to_completion();
    assert_contains_all(
        &installed.expect_success(),
        &["uses the external API server"],
    );

    let read_lease_holder = || {
        server.get_object("Lease", SYSTEM_NAMESPACE, "pennant")?["spec"]["holderIdentity"]
            .as_str()
            .map(str::to_owned)
    };
    for command in [
        "pennant hub --kubeconfig new.yaml --hub-id 8b91fa334081699c",
        "pennant hub --kubeconfig hub.yaml",
    ] {
        let previous_holder = read_lease_holder();
        let script = format!("exec {}", assert_documented("operations", command));
        let mut hub = BackgroundProcess::spawn_command(
            &mut fixture.build_shell_command(&script),
            &fixture.directory.join("hub.log"),
        );
        wait_until("the hub acquires the Lease", || {
            hub.assert_running();
            read_lease_holder().is_some_and(|current_holder| {
                !current_holder.is_empty() && Some(current_holder) != previous_holder
            })
        });
        hub.send_signal(Signal::TERM);
        wait_until("the hub process exits", || hub.poll_exit_status());
    }
}

/// Runs the database examples up to the first role probe, which needs a real container.
fn run_database_examples(fixture: &DocsFixture) {
    fixture.assert_output_contains(
        "databases",
        "pennant apply -f policies/databases",
        "postgresql-patroni created",
    );
    fixture.assert_output_contains(
        "databases",
        "pennant apply -f policies/databases/examples/postgresql.yaml",
        "orders created",
    );
    fixture.wait_for_output(
        "databases",
        "pennant render --cluster eu-1",
        "name: orders-postgresql",
    );
    fixture.wait_for_output(
        "databases",
        "pennant explain db/orders",
        "componentSpecs[postgresql].resources.limits.memory",
    );
    fixture.wait_for_output("database-operations", "pennant db status orders", "3/3");
    wait_until("the credential Secret has a password", || {
        let password = fixture.run_example(
            "database-operations",
            "pennant db credentials orders --cluster eu-1 --key password",
        );
        password.exit_code == 0 && !password.stdout.trim().is_empty()
    });
    fixture.assert_output_contains(
        "README",
        "pennant apply -f policies/rollouts/orders.yaml",
        "created",
    );
    fixture.assert_output_contains(
        "README",
        "kubectl annotate db orders --overwrite postgresql.pennant.dev/max_connections=200",
        "annotated",
    );
    fixture.wait_for_output("rollouts", "pennant rollout status", "canary");
}
