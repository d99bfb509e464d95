//! `init`, `deinit` and the chart, on a host without nodes. `tests/lab/run deploy` runs the pods.

use std::os::unix::fs::{PermissionsExt, symlink};

use base64::prelude::{BASE64_STANDARD, Engine};
use pennant::api::object::ObjectExt;
use pennant::sandbox::cluster::{LocalCluster, LocalClusterRole, ReservedPort};
use pennant::sandbox::executables::{Executable, locate_executable};
use serde_json::{Value, json};

use super::{assert_contains_all, write_file};
use crate::harness::{
    CommandRunner, build_tool_command, create_temp_directory, generate_unique_name, get_eu_member,
    get_us_member,
};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");

#[test]
fn chart_template_is_reproducible_and_accepts_assigned_user_ids() {
    let render_chart = |flags: &[&str]| {
        let mut helm = build_tool_command(Executable::Helm);
        helm.args(["template", "pennant", CHART, "--set=image=example"])
            .args(flags);
        helm.run_to_completion().expect_success()
    };
    let manifests = render_chart(&[]);
    assert_eq!(manifests, render_chart(&[]));
    assert!(!manifests.contains("kind: Secret"));
    assert_contains_all(&manifests, &["generate-keys", "runAsUser: 65532"]);
    for flag in [
        "--api-versions=security.openshift.io/v1",
        "--set=userId=assigned",
    ] {
        let manifests = render_chart(&[flag]);
        assert!(
            ["runAsUser", "runAsGroup", "fsGroup"]
                .iter()
                .all(|field| !manifests.contains(field))
        );
        assert_contains_all(&manifests, &["runAsNonRoot: true"]);
    }
}

#[test]
fn chart_passes_lint_and_matches_crate_version() {
    let run_helm = |arguments: &[&str]| {
        build_tool_command(Executable::Helm)
            .args(arguments)
            .arg(CHART)
            .run_to_completion()
    };
    run_helm(&[
        "lint",
        "--strict",
        "--set=image=example,controller.webhook=true",
    ])
    .expect_success();
    assert_contains_all(
        &run_helm(&["show", "chart"]).expect_success(),
        &[concat!("appVersion: ", env!("CARGO_PKG_VERSION"))],
    );
    assert_contains_all(&run_helm(&["template"]).expect_failure(), &["set `image`"]);
    assert_contains_all(
        &run_helm(&["template", "--set=image=example,controller.replica=3"]).expect_failure(),
        &["replica"],
    );
}

#[test]
fn init_preserves_keys_across_upgrade_and_deinit() {
    let host = get_eu_member();
    let namespace = generate_unique_name("hub");
    let directory = create_temp_directory("init");
    symlink(
        locate_executable(Executable::Helm).unwrap(),
        directory.join("helm"),
    )
    .unwrap();
    let run_pennant = |arguments: &[&str]| {
        host.build_pennant_command()
            .env("PATH", &directory)
            .current_dir(&directory)
            .args(arguments)
            .args(["-n", &namespace])
            .run_to_completion()
    };
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    host.apply_objects(json!({
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": namespace, "labels": labels},
    }));
    let get_pod_template =
        |kind, name| host.get_object(kind, &namespace, name).unwrap()["spec"]["template"].clone();
    let get_pod_templates = || {
        [
            get_pod_template("StatefulSet", "pennant-api"),
            get_pod_template("Deployment", "pennant-controller"),
        ]
    };

    assert_contains_all(
        &run_pennant(&["init", "--no-wait"]).expect_failure(),
        &["set `image`"],
    );
    assert_contains_all(
        &run_pennant(&[
            "init",
            "--no-wait",
            "--image=example:1",
            "--set=controller.replicas=3",
            // The version of the local API servers, whose flags are compared below.
            "--set=apiServer.image=registry.k8s.io/kube-apiserver:v1.34.3",
        ])
        .expect_success(),
        &["hub.kubeconfig"],
    );
    let file = directory.join("hub.kubeconfig");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_contains_all(
        &std::fs::read_to_string(&file).unwrap(),
        &[
            "https://127.0.0.1:6443",
            &format!("pennant-api.{namespace}.svc"),
        ],
    );
    let keys = host
        .get_object("Secret", &namespace, "pennant-keys")
        .unwrap();
    let initial_templates = get_pod_templates();
    for (index, template) in initial_templates.iter().enumerate() {
        let mut spec = template["spec"].clone();
        spec["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "data", "emptyDir": {}}));
        let metadata = json!({"name": format!("restricted-{index}"), "namespace": namespace});
        host.apply_objects(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        );
    }
    let local_command = LocalCluster {
        role: LocalClusterRole::Hub,
        ..host.cluster.clone()
    }
    .build_api_server_command(&ReservedPort::new(0).unwrap())
    .unwrap();
    let controller_manager_command = LocalCluster {
        role: LocalClusterRole::Hub,
        ..host.cluster.clone()
    }
    .build_controller_manager_command()
    .unwrap();
    for (local_command, container_index, name) in [
        (&local_command, 0, "--disable-admission-plugins="),
        (&local_command, 0, "--feature-gates="),
        (&local_command, 0, "--runtime-config="),
        (&local_command, 0, "--service-cluster-ip-range="),
        (&controller_manager_command, 2, "--controllers="),
    ] {
        let flag = local_command
            .get_args()
            .filter_map(|flag| flag.to_str())
            .find(|flag| flag.starts_with(name))
            .unwrap();
        let command = &initial_templates[0]["spec"]["containers"][container_index]["command"];
        assert!(
            command.as_array().unwrap().contains(&flag.into()),
            "{flag} is not in {command}"
        );
    }

    run_pennant(&["init", "--no-wait", "--image=example:2"]).expect_success();
    let upgraded_templates = get_pod_templates();
    assert_eq!(
        (
            &upgraded_templates[0],
            &upgraded_templates[1]["spec"]["containers"][0]["image"]
        ),
        (&initial_templates[0], &json!("example:2"))
    );
    assert_eq!(
        host.get_object("Deployment", &namespace, "pennant-controller")
            .unwrap()["spec"]["replicas"],
        3
    );
    let existing_file = write_file(&directory, "existing", "original");
    assert_contains_all(
        &run_pennant(&["init", "--no-wait", "--write-kubeconfig", &existing_file]).expect_failure(),
        &["was not written"],
    );
    assert_eq!(std::fs::read_to_string(existing_file).unwrap(), "original");

    assert_contains_all(
        &run_pennant(&["init", "--no-wait", "--set=apiServer.replicas=3"]).expect_failure(),
        &["cannot change to 3"],
    );
    let get_storage_keys = || {
        host.get_object("Secret", &namespace, "pennant-storage")
            .unwrap()["data"]
            .take()
    };
    let storage_keys = get_storage_keys();
    // The default image is approached by one minor version at a time.
    let values = std::fs::read_to_string(format!("{CHART}/values.yaml")).unwrap();
    let default_image = values
        .split_whitespace()
        .find(|word| word.contains("/kube-apiserver:"))
        .unwrap();
    for expected_version in [":v1.35.", ":v1.36.", default_image] {
        let output = run_pennant(&[
            "init",
            "--no-wait",
            &format!("--set=apiServer.image={default_image}"),
        ]);
        assert_eq!(
            output.stderr.contains("run `init` again"),
            expected_version != default_image
        );
        output.expect_success();
        let image = &get_pod_templates()[0]["spec"]["containers"][0]["image"];
        assert_contains_all(image.as_str().unwrap(), &[expected_version]);
    }

    run_pennant(&["deinit"]).expect_success();
    assert!(
        host.list_objects("StatefulSet", &namespace).is_empty()
            && host.list_objects("Deployment", &namespace).is_empty()
    );
    run_pennant(&["init", "--no-wait", "--image=example:2"]).expect_success();
    assert_eq!(
        host.get_object("Secret", &namespace, "pennant-keys")
            .unwrap()["data"],
        keys["data"]
    );
    assert_eq!(get_storage_keys(), storage_keys);
    let list_secret_keys = || {
        ["keys", "storage", "admin", "controller"].map(|name| {
            let secret = host
                .get_object("Secret", &namespace, &format!("pennant-{name}"))
                .unwrap();
            Vec::from_iter(secret["data"].as_object().unwrap().keys().cloned())
        })
    };
    let rendered_keys = list_secret_keys();
    run_pennant(&["deinit", "--purge"]).expect_success();
    assert!(host.list_objects("Secret", &namespace).is_empty());
    assert!(
        host.list_objects("PersistentVolumeClaim", &namespace)
            .is_empty()
    );

    // The Job of `helm template` creates the same Secrets, once.
    let generate_keys = |member_count| {
        run_pennant(&[
            "chart-task",
            "generate-keys",
            "--release=pennant",
            "--etcd-members",
            member_count,
        ])
    };
    generate_keys("1").expect_success();
    assert_eq!(list_secret_keys(), rendered_keys);
    let generated_secrets = host.list_objects("Secret", &namespace);
    generate_keys("1").expect_success();
    assert_contains_all(
        &generate_keys("3").expect_failure(),
        &["cannot change to 3"],
    );
    assert!(host.list_objects("Secret", &namespace) == generated_secrets);
    for secret in &generated_secrets {
        host.delete_object("Secret", &namespace, secret.name());
    }

    // Only the current context of a kubeconfig is uploaded.
    let mut external_kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(get_us_member().get_kubeconfig_path()).unwrap())
            .unwrap();
    external_kubeconfig["users"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "other", "user": {"token": "unrelated"}}));
    let init_with_external_server = |kubeconfig: &Value| {
        run_pennant(&[
            "init",
            "--no-wait",
            "--image=example:2",
            "--hub-kubeconfig",
            &write_file(&directory, "external", &kubeconfig.to_string()),
        ])
    };
    init_with_external_server(&external_kubeconfig).expect_success();
    let stored = host
        .get_object("Secret", &namespace, "pennant-kubeconfig")
        .unwrap();
    let stored = String::from_utf8(
        BASE64_STANDARD
            .decode(stored["data"]["kubeconfig"].as_str().unwrap())
            .unwrap(),
    )
    .unwrap();
    assert!(
        !stored.contains("unrelated") && host.list_objects("StatefulSet", &namespace).is_empty()
    );
    host.run_pennant(&[
        "get",
        "namespaces",
        "--kubeconfig",
        &write_file(&directory, "stored", &stored),
    ])
    .expect_success();
    external_kubeconfig["users"][0]["user"] = json!({"exec": {"command": "login"}});
    assert_contains_all(
        &init_with_external_server(&external_kubeconfig).expect_failure(),
        &["exec is not usable inside a pod"],
    );
    run_pennant(&["deinit"]).expect_success();
    assert!(
        host.list_objects("Secret", &namespace)
            .iter()
            .all(|secret| !secret.name().starts_with("pennant"))
    );
}
