//! Real cluster definitions render to objects that an API server accepts.

use std::fs;

use pennant::api::object::ObjectExt;
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use super::build_propagation_policy;
use crate::harness::{CommandOutput, get_eu_member};
use crate::preview::{CLUSTERS, TestDirectory, assert_contains_all, parse_list_items};

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn render_files(files: &[(&str, &str)]) -> CommandOutput {
    let directory = TestDirectory::from_files(files);
    directory.write_file("clusters.yaml", CLUSTERS);
    directory.write_file(
        "placement.json",
        build_propagation_policy("default", &[]).to_string(),
    );
    directory.run_pennant("render -f . --cluster eu-1 -o json")
}

#[track_caller]
fn assert_server_accepts(name: &str, objects: &[Value]) {
    assert!(
        objects.iter().any(|object| object.kind() == "StatefulSet"),
        "{name}"
    );
    // The API server validates a Job's pod template fully, but a StatefulSet's only partially.
    let convert_to_job = |stateful_set: &Value| {
        let mut job =
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": stateful_set["metadata"]});
        job["spec"]["template"] = stateful_set["spec"]["template"].clone();
        job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
        job
    };
    let jobs: Vec<_> = objects
        .iter()
        .filter(|object| object.kind() == "StatefulSet")
        .map(convert_to_job)
        .collect();
    for object in objects.iter().chain(&jobs) {
        let path =
            get_eu_member().build_object_path(object.kind(), object.namespace(), object.name());
        let request = ApiRequest::apply(path, object.to_string())
            .with_param("dryRun", "All")
            .with_param("fieldValidation", "Strict");
        get_eu_member()
            .send_request(request)
            .unwrap_or_else(|error| panic!("{name}: {}: {error}", object.to_key()));
    }
}

#[test]
fn render_accepts_kubeblocks_addons_or_reports_cause() {
    let Ok(files) = fs::read_dir(format!("{PROJECT_ROOT}/../shared/cases/addons")) else {
        return eprintln!("skipped: ../shared/cases/addons does not exist");
    };
    for path in files.map(|file| file.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let text = fs::read_to_string(&path).unwrap();
        match (name, render_files(&[(name, &text)])) {
            ("llm.yaml", output) => assert_contains_all(
                &output.expect_failure(),
                &["spec.clusterVersionRef: ClusterVersion vllm-baichuan2-13b not found"],
            ),
            ("mysql.yaml", output) => assert_contains_all(
                &output.expect_failure(),
                &["volume \"data\" is a data volume and has no PVC template"],
            ),
            (_, output) => assert_server_accepts(name, &parse_list_items(&output.expect_success())),
        }
    }
}

#[test]
fn render_produces_valid_objects_for_bundled_definitions() {
    for name in ["postgresql", "redis", "valkey", "etcd"] {
        let read_manifest = |directory| {
            fs::read_to_string(format!(
                "{PROJECT_ROOT}/policies/databases/{directory}{name}.yaml"
            ))
            .unwrap()
        };
        let example = read_manifest("examples/");
        let database = example.split("\n---").next().unwrap();
        let definition = read_manifest("");
        let mut files = vec![
            ("definition.yaml", &*definition),
            ("example.yaml", database),
        ];
        if matches!(name, "redis" | "valkey") {
            let templates = include_str!("../../../policies/databases/sentinel.yaml");
            files.push(("sentinel.yaml", templates));
        }
        let output = render_files(&files);
        assert_eq!(output.stderr, "");
        assert_server_accepts(name, &parse_list_items(&output.expect_success()));
    }
}

#[test]
fn render_produces_valid_objects_with_all_optional_fields() {
    let mut database = super::build_database("default", "Halt");
    database["metadata"]["annotations"] = json!({"pennant.dev/config-manager-image": "tools:1"});
    let optional_fields = json!({
        "tls": true,
        "issuer": {"name": "KubeBlocks"},
        "Service": [{"name": "public", "serviceType": "LoadBalancer"}],
        "affinity": {
            "topologyKeys": ["zone"],
            "nodeLabels": {"disk": "ssd"},
            "tenancy": "DedicatedNode",
        },
    });
    json_patch::merge(&mut database["spec"]["componentSpecs"][0], &optional_fields);
    let output = render_files(&[
        ("ledger.yaml", super::LEDGER_DEFINITION),
        ("books.json", &database.to_string()),
    ]);
    assert_server_accepts("ledger", &parse_list_items(&output.expect_success()));
}
