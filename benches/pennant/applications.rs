//! Installs and upgrades a chart of kube-prometheus-stack's size on real members: as a
//! ClusterApplication, with helm on each member in parallel, and by direct writes, which are the
//! lower bound.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use pennant::api::object::as_items;
use pennant::manifest::parse_manifests;
use pennant::sandbox::executables::Executable;
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use crate::harness::{
    CommandRunner, TestHub, TestServer, build_tool_command, create_temp_directory,
};
use crate::{compute_percentile, read_size_variable};

const CRD_COUNT: usize = 10;
/// Makes each CRD about 400 KiB.
const FIELDS_PER_CRD: usize = 1500;
const CONVERGENCE_TIMEOUT: Duration = Duration::from_mins(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const INSTALLED_LEVEL: &str = "info";
/// How long the members are observed after an apply that changes nothing.
const IDLE_PERIOD: Duration = Duration::from_secs(5);

/// 120 objects, of which one depends on the value `level`.
const TEMPLATE: &str = r#"
{{- range $index := until 40 }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: part-{{ $index }}}
data:
  level: {{ eq $index 0 | ternary $.Values.level "info" | quote }}
  rules: {{ repeat 500 "up == 0; " | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: part-{{ $index }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: part-{{ $index }}}
spec:
  selector: {matchLabels: {app: part-{{ $index }}}}
  template:
    metadata: {labels: {app: part-{{ $index }}}}
    spec: {containers: [{name: main, image: "registry.example/part:1"}]}
{{- end }}
"#;

fn build_crd(group: &str, index: usize) -> Value {
    let build_field = |number| {
        let description = format!("Field {number}. {}", "It configures one aspect. ".repeat(9));
        (
            format!("field{number}"),
            json!({"type": "string", "description": description}),
        )
    };
    let properties: Map<_, _> = (0..FIELDS_PER_CRD).map(build_field).collect();
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("monitor{index}s.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": format!("Monitor{index}"), "plural": format!("monitor{index}s")},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// Writes a chart whose CRDs are in a group of their own, and returns its path.
fn write_chart(name: &str) -> String {
    let directory = create_temp_directory(name);
    let write_file = |path: &str, content: &str| {
        fs::create_dir_all(directory.join(Path::new(path).parent().unwrap())).unwrap();
        fs::write(directory.join(path), content).unwrap();
    };
    write_file(
        "Chart.yaml",
        "{apiVersion: v2, name: stack, version: 1.0.0}",
    );
    write_file("values.yaml", "level: info");
    write_file("templates/parts.yaml", TEMPLATE);
    for index in 0..CRD_COUNT {
        let crd = build_crd(&format!("{name}.example.com"), index);
        write_file(
            &format!("crds/{index}.yaml"),
            &pennant::manifest::to_yaml(&crd),
        );
    }
    directory.display().to_string()
}

/// Runs `operation` for all members in parallel, and returns the elapsed seconds.
fn time_on_members(members: &[TestServer], operation: impl Fn(&TestServer) + Sync) -> f64 {
    let start_time = Instant::now();
    std::thread::scope(|scope| {
        for member in members {
            scope.spawn(|| operation(member));
        }
    });
    start_time.elapsed().as_secs_f64()
}

fn count_writes(members: &[TestServer]) -> u64 {
    let count_member_writes = |member: &TestServer| {
        let plurals = ["configmaps", "secrets", "serviceaccounts", "deployments"];
        plurals
            .map(|plural| member.count_resource_writes(plural))
            .iter()
            .sum::<u64>()
    };
    members.iter().map(count_member_writes).sum()
}

fn measure_direct_install(members: &[TestServer]) -> f64 {
    let manifests = build_tool_command(Executable::Helm)
        .args([
            "template",
            "stack",
            &write_chart("direct"),
            "--include-crds",
        ])
        .run_to_completion()
        .expect_success();
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "direct"}});
    let mut objects = vec![namespace];
    for mut document in parse_manifests("chart", &manifests).unwrap() {
        if document.object["kind"] != "CustomResourceDefinition" {
            document.object["metadata"]["namespace"] = "direct".into();
        }
        objects.push(document.object);
    }
    time_on_members(members, |member| _ = member.apply_objects(objects.clone()))
}

fn get_level(member: &TestServer) -> Value {
    member.get_object("ConfigMap", "stack", "part-0").unwrap()["data"]["level"].take()
}

/// Prints the seconds of an install, the median of three upgrades, and the writes of an unchanged
/// upgrade. `deploy_level` returns the seconds until every member had the chart with that value.
fn measure_tool(
    name: &str,
    members: &[TestServer],
    deploy_level: impl Fn(&str) -> f64,
) -> [f64; 2] {
    let measure_level = |level: &str| {
        let seconds = deploy_level(level);
        assert!(members.iter().all(|member| get_level(member) == level));
        seconds
    };
    let install_seconds = measure_level(INSTALLED_LEVEL);
    // An API server aggregates the schemas of new CRDs in the background.
    std::thread::sleep(IDLE_PERIOD);
    let samples = ["debug", "warning", "error"].map(measure_level);
    let upgrade_seconds = compute_percentile(samples.to_vec(), 0.5).unwrap();
    let initial_write_count = count_writes(members);
    measure_level("error");
    std::thread::sleep(IDLE_PERIOD);
    println!(
        "{name}: install {install_seconds:.1} s, upgrade of one value {upgrade_seconds:.2} s, {} \
         member writes when nothing changed",
        count_writes(members) - initial_write_count
    );
    [install_seconds, upgrade_seconds]
}

fn poll_until(start_time: Instant, is_done: impl Fn() -> bool) {
    while !is_done() {
        assert!(
            start_time.elapsed() < CONVERGENCE_TIMEOUT,
            "the members did not converge"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn is_applied_on_members(application: &Value, member_count: usize) -> bool {
    let status = &application["status"];
    let applied_groups = as_items(&status["clusters"])
        .iter()
        .filter(|group| group["state"] == "Applied");
    status["observedGeneration"] == application["metadata"]["generation"]
        && applied_groups
            .map(|group| as_items(&group["names"]).len())
            .sum::<usize>()
            == member_count
}

pub fn run_benchmark() {
    let member_count = read_size_variable("MEMBERS", 10);
    // Each tool gets new members, since stored CRDs slow an API server down.
    let start_members = || {
        let start_member = |number| TestServer::start_member(&format!("member{number}"));
        Vec::from_par_iter((1..=member_count).into_par_iter().map(start_member))
    };
    let direct_seconds = measure_direct_install(&start_members());
    println!("direct writes to {member_count} members: install {direct_seconds:.1} s");

    let members = start_members();
    let chart = write_chart("helm");
    let [_, helm_upgrade_seconds] = measure_tool("helm", &members, |level| {
        let value_flag = format!("--set=level={level}");
        let arguments = [
            "upgrade",
            "--install",
            "stack",
            &chart,
            "-n",
            "stack",
            "--create-namespace",
            &value_flag,
        ];
        time_on_members(&members, |member| {
            _ = member.run_helm(&arguments).expect_success()
        })
    });
    drop(members);

    let members = start_members();
    let hub = TestHub::start_without_members();
    members.iter().for_each(|member| hub.add_member(member));
    let chart = write_chart("pennant");
    let [install_seconds, upgrade_seconds] = measure_tool("pennant", &members, |level| {
        let start_time = Instant::now();
        hub.build_pennant_command()
            .args([
                "app",
                "apply",
                "stack",
                "-n",
                "stack",
                "--cluster-scoped",
                "--all-clusters",
            ])
            .args(["--chart", &chart, &format!("--set=level={level}")])
            .run_to_completion()
            .expect_success();
        // As for helm, an upgrade ends with the last write. The status can follow a second later.
        let upgrade_seconds = (level != INSTALLED_LEVEL).then(|| {
            for member in &members {
                poll_until(start_time, || get_level(member) == level);
            }
            start_time.elapsed().as_secs_f64()
        });
        poll_until(start_time, || {
            let application = hub.get_object("ClusterApplication", "", "stack").unwrap();
            is_applied_on_members(&application, member_count)
        });
        upgrade_seconds.unwrap_or_else(|| start_time.elapsed().as_secs_f64())
    });
    println!(
        "pennant: install in {:.2} x the time of direct writes, upgrade {:.1} x as fast as helm",
        install_seconds / direct_seconds,
        helm_upgrade_seconds / upgrade_seconds
    );
}
