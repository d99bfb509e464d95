//! Applications from bundles and repositories, through `pennant app` and a running hub.

use std::sync::atomic::Ordering;

use pennant::api::object::ObjectExt;
use pennant::api::secret::decode_secret_text;
use serde_json::{Value, json};

use super::repository::{ChartRepository, PASSWORD, USERNAME};
use super::{
    assert_contains_all, build_policy, build_secret, build_secret_rule, create_chart_copy,
    write_file,
};
use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{
    CommandOutput, CommandRunner, TestHub, TestServer, get_eu_member, get_us_member, wait_until,
};

pub fn run_in_namespace(hub: &TestHub, namespace: &str, arguments: &str) -> CommandOutput {
    let mut command = hub.build_pennant_command();
    command
        .args(arguments.split(' '))
        .args(["-n", namespace])
        .run_to_completion()
}

/// Waits until the report of the application `name` satisfies `is_expected`, and returns it.
#[track_caller]
fn wait_for_report(
    hub: &TestHub,
    namespace: &str,
    name: &str,
    is_expected: impl Fn(&Value) -> bool,
) -> Value {
    wait_until("the application has the expected status", || {
        let output = run_in_namespace(hub, namespace, &format!("app status {name} -o json"));
        let report: Value = serde_json::from_str(&output.expect_success()).unwrap();
        if report["isCurrent"] == true && is_expected(&report) {
            Ok(report)
        } else {
            Err(report)
        }
    })
}

#[track_caller]
fn wait_for_message(hub: &TestHub, namespace: &str, name: &str, expected: &str) -> Value {
    wait_for_report(hub, namespace, name, |report| {
        report["members"][0]["message"]
            .to_string()
            .contains(expected)
    })
}

#[track_caller]
pub fn wait_for_setting(
    member: &TestServer,
    namespace: &str,
    name: &str,
    key: &str,
    expected: &str,
) -> Value {
    member.wait_for_object("ConfigMap", namespace, name, |object| {
        object["data"][key] == expected
    })
}

#[test]
fn applications_from_every_source_reach_members() {
    let repository = ChartRepository::start_with_versions(&["1.0.0", "1.1.0", "1.2.0"]);
    let ChartRepository {
        address,
        tls_address,
        ..
    } = &*repository;
    let allow_flag = format!(
        "--allowed-chart-repository=http://{address}/charts,oci://{address}/charts,\
         https://{tls_address}/charts,oci://{tls_address}/charts"
    );
    let hub = TestHub::start_on_server(
        TestServer::start_hub(),
        &["--leader-elect=false", &allow_flag],
    );
    hub.add_member(get_eu_member());
    hub.add_member(get_us_member());
    std::thread::scope(|scope| {
        scope.spawn(|| check_local_chart(&hub));
        scope.spawn(|| {
            check_repositories(&hub, &repository);
            check_tls_repositories(&hub, &repository);
        });
        scope.spawn(|| check_manifest_bundles(&hub));
        scope.spawn(|| super::generated::check_renewal_and_integers(&hub));
        scope.spawn(|| check_secret_template_override(&hub));
        scope.spawn(|| super::adoption::check_adoption_from_members(&hub));
        scope.spawn(|| super::adoption::check_adoption_from_hub(&hub));
    });
    check_documented_commands(&hub);
    let log = hub.read_log();
    assert!(
        !log.contains(PASSWORD) && !log.to_lowercase().contains("hunter"),
        "{log}"
    );
}

/// A chart over 1 MiB, with generated values and with values from Secrets.
fn check_local_chart(hub: &TestHub) {
    let namespace = &hub.create_namespace("local");
    let directory = create_chart_copy("local");
    let mut rng = fastrand::Rng::with_seed(1);
    write_file(
        &directory,
        "chart/random.bin",
        Vec::from_iter((0..1_500_000).map(|_| rng.u8(..))),
    );
    let rules = json!({"overrideRules": [build_secret_rule("/spec/values/token")]});
    hub.apply_objects(build_policy(
        "OverridePolicy",
        namespace,
        "Application",
        rules,
    ));
    for region in ["eu", "us"] {
        let data = json!({"token": format!("hunter-{region}")});
        hub.apply_objects(build_secret(namespace, &format!("token-{region}"), data));
    }
    let apply_chart = |flags: &str| {
        let command = format!(
            "app apply web --chart {}/chart {flags}",
            directory.display()
        );
        run_in_namespace(hub, namespace, &command).expect_success()
    };
    let output = apply_chart("--all-clusters --set removable=null");
    assert_eq!(
        output.matches("secret/pennant-bundle-").count(),
        3,
        "{output}"
    );
    let wait_for_token = |member: &TestServer, expected: &str| {
        member.wait_for_object("Deployment", namespace, "web", |object| {
            object["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"] == expected
        })
    };
    let installed = wait_for_token(get_eu_member(), "token-HUNTER-EU");
    wait_for_token(get_us_member(), "token-HUNTER-US");
    let settings = wait_for_setting(get_eu_member(), namespace, "web", "greeting", "hello");
    assert_eq!(settings["data"]["removable"], Value::Null);
    let [password, other_password] = [get_eu_member(), get_us_member()].map(|member| {
        decode_secret_text(
            &member.wait_for_object("Secret", namespace, "web", |_| true),
            "password",
        )
        .unwrap()
    });
    assert!(password != other_password && password.len() == 20);
    let output = apply_chart("--set removable=null");
    assert!(
        output.lines().all(|line| line.ends_with(" unchanged")),
        "{output}"
    );

    apply_chart("--set greeting=upgraded");
    wait_for_setting(get_eu_member(), namespace, "web", "greeting", "upgraded");
    wait_for_report(hub, namespace, "web", |report| {
        report["members"][0]["state"] == "Applied"
    });
    assert_eq!(
        wait_for_token(get_eu_member(), "token-HUNTER-EU")["spec"],
        installed["spec"]
    );

    apply_chart("--set host=replica");
    hub.apply_objects(build_secret(
        namespace,
        "token-eu",
        json!({"token": "hunter-rotated"}),
    ));
    let rotated = wait_for_token(get_eu_member(), "token-HUNTER-ROTATED");
    get_eu_member().wait_for_object("Secret", namespace, "web", |secret| {
        decode_secret_text(secret, "url") == Some(format!("postgres://web:{password}@replica/web"))
    });
    assert_ne!(
        rotated["spec"]["template"]["metadata"],
        installed["spec"]["template"]["metadata"]
    );

    let manifests = run_in_namespace(hub, namespace, "render --cluster eu").expect_success();
    assert_contains_all(&manifests, &["token-HUNTER-ROTATED"]);
    let explanation = run_in_namespace(hub, namespace, "explain application/web").expect_success();
    assert_contains_all(&explanation, &["Renders Deployment", "token-eu"]);
    let stored =
        ["Application", "ResourceBinding", "Event"].map(|kind| hub.list_objects(kind, namespace));
    let stored_text = format!("{stored:?}{explanation}").to_lowercase();
    assert!(!stored_text.contains("hunter") && !stored_text.contains(&password.to_lowercase()));

    run_in_namespace(hub, namespace, "app delete web").expect_success();
    get_eu_member().wait_for_deletion("Deployment", namespace, "web");
    let secrets = hub.list_objects("Secret", namespace);
    assert_eq!(
        Vec::from_iter(secrets.iter().map(Value::name)),
        ["token-eu", "token-us"]
    );
}

fn check_repositories(hub: &TestHub, repository: &ChartRepository) {
    let namespace = &hub.create_namespace("remote");
    let address = &repository.address;
    let store_password = |password: &str| {
        hub.apply_objects(build_secret(
            namespace,
            "login",
            json!({"username": USERNAME, "password": password}),
        ))
    };
    let apply_chart = |arguments: &str| {
        let command = format!("app apply {arguments} --repository-secret login --all-clusters");
        run_in_namespace(hub, namespace, &command).expect_success()
    };
    store_password("hunter2");
    apply_chart(&format!(
        "other --chart http://{address}/unlisted/web --version 1.0.0"
    ));
    wait_for_message(hub, namespace, "other", "--allowed-chart-repository");
    assert_eq!(repository.request_count.load(Ordering::Relaxed), 0);

    let http_chart = format!("web --chart http://{address}/charts/web");
    apply_chart(&format!("{http_chart} --version 1.0.0"));
    wait_for_message(hub, namespace, "web", "401 Unauthorized");
    store_password(PASSWORD);
    apply_chart(&format!(
        "other --chart oci://{address}/charts/web --version 1.1.0 --plain-http"
    ));
    wait_for_setting(get_eu_member(), namespace, "other", "chartVersion", "1.1.0");

    let version_rule = json!({
        "targetCluster": {"clusterNames": ["us"]},
        "overriders": {"merge": {"spec": {"source": {"helm": {"version": "1.1.0"}}}}},
    });
    hub.apply_objects(build_policy(
        "OverridePolicy",
        namespace,
        "Application",
        json!({"overrideRules": [version_rule]}),
    ));
    for (name, versions) in [
        ("web", json!({"1.0.0": ["eu"], "1.1.0": ["us"]})),
        ("other", json!({"1.1.0": ["eu", "us"]})),
    ] {
        wait_for_report(hub, namespace, name, |report| {
            report["chartVersions"] == versions
        });
    }
    let status = run_in_namespace(hub, namespace, "app status web").expect_success();
    assert_contains_all(&status, &["Version skew: 1.0.0 on eu; 1.1.0 on us"]);
    assert_contains_all(
        &run_in_namespace(hub, namespace, "app list").expect_success(),
        &["1.0.0 (1), 1.1.0 (1)"],
    );

    let installed = wait_for_setting(get_eu_member(), namespace, "web", "chartVersion", "1.0.0");
    repository.is_down.store(true, Ordering::Relaxed);
    apply_chart(&format!("{http_chart} --version 1.2.0"));
    wait_for_message(hub, namespace, "web", "503");
    assert_eq!(
        get_eu_member().get_object("ConfigMap", namespace, "web"),
        Some(installed)
    );
    repository.is_down.store(false, Ordering::Relaxed);
    wait_for_setting(get_eu_member(), namespace, "web", "chartVersion", "1.2.0");
    // Without `--version`, the latest one is pinned.
    assert_contains_all(&apply_chart(&http_chart), &["/web unchanged"]);
}

/// A repository with a private CA is rejected until the Secret has `ca.crt`.
fn check_tls_repositories(hub: &TestHub, repository: &ChartRepository) {
    let namespace = &hub.create_namespace("tls");
    let mut credentials = json!({"username": USERNAME, "password": PASSWORD});
    hub.apply_objects(build_secret(namespace, "login", credentials.clone()));
    let schemes = ["https", "oci"];
    for scheme in schemes {
        let command = format!(
            "app apply {scheme} --chart {scheme}://{}/charts/web --version 1.0.0 \
             --repository-secret login -C eu",
            repository.tls_address
        );
        run_in_namespace(hub, namespace, &command).expect_success();
        wait_for_message(hub, namespace, scheme, "signed by unknown authority");
    }
    credentials["ca.crt"] = repository.certificate.as_str().into();
    hub.apply_objects(build_secret(namespace, "login", credentials));
    for scheme in schemes {
        wait_for_setting(get_eu_member(), namespace, scheme, "chartVersion", "1.0.0");
    }
}

fn check_manifest_bundles(hub: &TestHub) {
    let namespace = &hub.create_namespace("plain");
    let directory = create_chart_copy("plain");
    let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: note}, data: {text: plain}}";
    let manifest_path = write_file(&directory, "note.yaml", manifest);
    write_file(
        &directory,
        "kustomization.yaml",
        "{resources: [note.yaml], namePrefix: built-}",
    );
    run_in_namespace(
        hub,
        namespace,
        &format!("app apply notes -f {manifest_path} -C eu"),
    )
    .expect_success();
    wait_for_setting(get_eu_member(), namespace, "note", "text", "plain");
    assert_eq!(
        run_in_namespace(hub, namespace, "wait application/notes").exit_code,
        0
    );
    run_in_namespace(
        hub,
        namespace,
        &format!("app apply notes -k {}", directory.display()),
    )
    .expect_success();
    wait_for_setting(get_eu_member(), namespace, "built-note", "text", "plain");
    get_eu_member().wait_for_deletion("ConfigMap", namespace, "note");
    assert_eq!(
        get_us_member().get_object("ConfigMap", namespace, "built-note"),
        None
    );

    let status =
        run_in_namespace(hub, namespace, "status application/notes -o json").expect_success();
    let status: Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["objects"][0]["kind"], "Application");
    assert_eq!(status["objects"][0]["members"][0]["name"], "eu");
    for (arguments, expected) in [
        (
            format!("notes -f {manifest_path} --set a=1"),
            "values require --chart",
        ),
        (
            "notes --chart stable/web".into(),
            "stable/web does not exist",
        ),
        (
            format!("Notes -f {manifest_path}"),
            "metadata.name: must be a DNS label",
        ),
    ] {
        let error =
            run_in_namespace(hub, namespace, &format!("app apply {arguments}")).expect_failure();
        assert_contains_all(&error, &[expected]);
    }
}

fn check_secret_template_override(hub: &TestHub) {
    let namespace = &hub.create_namespace("regional");
    let mut placement = build_policy(
        "PropagationPolicy",
        namespace,
        "Secret",
        json!({"placement": {}}),
    );
    placement["spec"]["resourceSelectors"][0]["name"] = json!("db");
    let rules = json!({"overrideRules": [build_secret_rule("/data/token")]});
    for object in [
        placement,
        build_policy("OverridePolicy", namespace, "Secret", rules),
        build_secret(namespace, "token-eu", json!({"token": "hunter-eu"})),
        build_secret(namespace, "db", json!({"user": "web"})),
    ] {
        hub.apply_objects(object);
    }
    let wait_for_token = |member: &TestServer, expected: &str| {
        member.wait_for_object("Secret", namespace, "db", |secret| {
            decode_secret_text(secret, "token").as_deref() == Some(expected)
        })
    };
    wait_for_token(get_eu_member(), "hunter-eu");
    hub.wait_for_object("ResourceBinding", namespace, "db-secret", |binding| {
        binding["status"]
            .to_string()
            .contains("/token-us does not exist")
    });
    assert_eq!(get_us_member().get_object("Secret", namespace, "db"), None);
    for (member, name) in [(get_us_member(), "token-us"), (get_eu_member(), "token-eu")] {
        hub.apply_objects(build_secret(
            namespace,
            name,
            json!({"token": "hunter-new"}),
        ));
        wait_for_token(member, "hunter-new");
    }
    let manifests = run_in_namespace(hub, namespace, "render --cluster us").expect_success();
    assert_contains_all(&manifests, &["token: aHVudGVyLW5ldw=="]);
}

fn check_documented_commands(hub: &TestHub) {
    let run_example = |page: &str, command: &str| {
        hub.build_pennant_command()
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(parse_documented_arguments(page, command))
            .run_to_completion()
            .expect_success()
    };
    run_example("README", "pennant apply -f examples/store");
    get_eu_member().wait_for_object("Deployment", "store", "store", |object| {
        object["spec"]["replicas"] == 5
    });
    assert_contains_all(
        &run_example("README", "pennant app status store -n store"),
        &["Application store"],
    );
    let explanation = run_example("README", "pennant explain application/store -n store");
    assert_contains_all(&explanation, &["spec.values.currency"]);
    run_example(
        "applications",
        "pennant app apply outlet -n store --chart examples/store/chart --set replicas=3 --all-clusters",
    );
    get_us_member().wait_for_object("Deployment", "store", "outlet", |object| {
        object["spec"]["replicas"] == 3
    });
    assert_contains_all(
        &run_example("applications", "pennant app list"),
        &["outlet"],
    );
    assert_contains_all(
        &run_example("applications", "pennant app status outlet -n store -o json"),
        &["versionSkew"],
    );
    run_example("applications", "pennant app delete outlet -n store");
    get_us_member().wait_for_deletion("Deployment", "store", "outlet");
}
