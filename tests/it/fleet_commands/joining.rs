//! `join` and `unjoin`.

use pennant::api::cluster::Cluster;
use pennant::api::object::ObjectExt;
use pennant::controller::member::token;
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use super::{assert_contains_all, assert_row, load_quickstart, write_file};
use crate::harness::{
    CommandRunner, FaultMode, HttpFaultProxy, TcpFaultProxy, TestHub, TestServer,
    assert_stays_true, block_on, create_temp_directory, generate_unique_name, get_eu_member,
    wait_until,
};

/// Returns whether the member authenticates the token in `secret`.
fn is_credential_accepted(cluster: &Value, secret: &Value) -> bool {
    block_on(async {
        let client = pennant::runtime::connect::build_member_client(
            &Cluster::from_object(cluster).unwrap(),
            secret,
        )
        .unwrap();
        match client.send_request(ApiRequest::get("/version")).await {
            Err(error) if error.is_unauthorized() => false,
            other => other.is_ok() || panic!("{other:?}"),
        }
    })
}

#[test]
fn join_rotates_credential_and_unjoin_preserves_workloads() {
    let hub = TestHub::start_without_members();
    let member = TestServer::start_member("lisbon");
    let kubeconfig = member.get_kubeconfig_path();
    let run_membership_command = |verb: &str, name: &str, flags: &[&str]| {
        hub.run_pennant(&[&[verb, name, "--cluster-kubeconfig", &kubeconfig], flags].concat())
    };
    assert_contains_all(
        &run_membership_command("join", "lisbon", &["--dry-run"]).expect_success(),
        &["(dry run)"],
    );
    assert_contains_all(
        &run_membership_command("join", "Lisbon", &[]).expect_failure(),
        &["metadata.name", "DNS label"],
    );
    assert_contains_all(
        &run_membership_command("join", "lisbon", &["--labels", "a b=c"]).expect_failure(),
        &["metadata.labels"],
    );
    assert!(
        hub.list_objects("Cluster", "").is_empty()
            && member
                .get_object("Namespace", "", "karmada-cluster")
                .is_none()
    );

    let topology_flags = [
        "--cluster-region=eu",
        "--cluster-provider=p",
        "--cluster-zones=a,b",
        "--labels=region=eu,tier=1",
    ];
    assert_contains_all(
        &run_membership_command("join", "lisbon", &topology_flags).expect_success(),
        &["cluster lisbon joined", "expires at"],
    );
    hub.wait_until_ready("lisbon");
    let cluster = hub.get_object("Cluster", "", "lisbon").unwrap();
    assert_eq!(
        cluster["spec"]["id"],
        member
            .get_object("Namespace", "", "kube-system")
            .unwrap()
            .get_metadata_field("uid")
    );
    assert_eq!(
        (&cluster["spec"]["zones"], cluster.get_label("tier")),
        (&json!(["a", "b"]), Some("1"))
    );
    hub.build_pennant_command()
        .args(["apply", "-f", "-"])
        .run_with_input(load_quickstart("shop"))
        .expect_success();
    member.wait_for_object("Deployment", "shop", "web", |web| {
        web["spec"]["replicas"] == 5
    });

    assert_contains_all(
        &run_membership_command("join", "again", &[]).expect_failure(),
        &["already joined as lisbon"],
    );
    let run_with_other_cluster = |verb| {
        hub.run_pennant(&[
            verb,
            "lisbon",
            "--cluster-kubeconfig",
            &get_eu_member().get_kubeconfig_path(),
        ])
        .expect_failure()
    };
    assert_contains_all(&run_with_other_cluster("join"), &["another cluster"]);
    assert_contains_all(
        &run_with_other_cluster("unjoin"),
        &["does not select lisbon"],
    );
    assert_contains_all(
        &hub.run_pennant(&[
            "join",
            "me",
            "--cluster-kubeconfig",
            &hub.get_kubeconfig_path(),
        ])
        .expect_failure(),
        &["the hub itself"],
    );

    let read_credential = || hub.get_object("Secret", "karmada-cluster", "lisbon");
    let first_secret = read_credential().unwrap();
    assert_eq!(
        run_membership_command("join", "lisbon", &["--token-ttl=1m"]).exit_code,
        2
    );
    assert_contains_all(
        &run_membership_command("join", "lisbon", &["--kinds=gizmos"]).expect_failure(),
        &["no kind \"gizmos\""],
    );
    assert_contains_all(
        &run_membership_command("join", "lisbon", &["--namespaces=a,"]).expect_failure(),
        &["not a valid namespace name"],
    );
    assert!(
        read_credential().unwrap() == first_secret
            && is_credential_accepted(&cluster, &first_secret),
        "a failed rotation must leave the credential unchanged"
    );
    assert_contains_all(
        &run_membership_command("join", "lisbon", &["--token-ttl=2h"]).expect_success(),
        &["has a new credential"],
    );
    let second_secret = read_credential().unwrap();
    wait_until("the first token is revoked", || {
        !is_credential_accepted(&cluster, &first_secret)
    });
    assert_eq!(
        hub.get_object("Cluster", "", "lisbon").unwrap()["spec"],
        cluster["spec"]
    );
    hub.patch_object(
        "ConfigMap",
        "shop",
        "settings",
        json!({"data": {"LOG_LEVEL": "debug"}}),
    );
    member.wait_for_object("ConfigMap", "shop", "settings", |member_object| {
        member_object["data"]["LOG_LEVEL"] == "debug"
    });

    run_membership_command("unjoin", "lisbon", &["--dry-run"]).expect_success();
    assert!(read_credential().is_some());
    assert_contains_all(
        &run_membership_command("unjoin", "lisbon", &[]).expect_success(),
        &["cluster lisbon unjoined"],
    );
    assert!(hub.list_objects("Cluster", "").is_empty() && read_credential().is_none());
    assert!(
        member
            .get_object(
                "ClusterRoleBinding",
                "",
                "karmada-controller-manager:karmada-lisbon"
            )
            .is_none()
    );
    wait_until("the second token is revoked", || {
        !is_credential_accepted(&cluster, &second_secret)
    });
    assert_stays_true("the Deployment exists on the member", || {
        member.get_object("Deployment", "shop", "web")
    });
    assert_contains_all(
        &hub.run_pennant(&["unjoin", "lisbon"]).expect_failure(),
        &["no member lisbon"],
    );

    // Objects on an unjoined cluster can still be pruned.
    let prune = hub
        .run_pennant(&[
            "prune",
            "--cluster-kubeconfig",
            &kubeconfig,
            "deploy",
            "--yes",
        ])
        .expect_success();
    assert_contains_all(
        &prune,
        &["the cluster is not joined", "Deployment shop/web removed"],
    );
    assert!(
        member.get_object("Deployment", "shop", "web").is_none()
            && member.get_object("Service", "shop", "web").is_some()
    );

    run_membership_command("join", "lisbon", &[]).expect_success();
    member.stop_api_server();
    assert_contains_all(
        &run_membership_command("unjoin", "lisbon", &[]).expect_failure(),
        &["cannot connect to member lisbon", "--force"],
    );
    assert!(read_credential().is_some());
    run_membership_command("unjoin", "lisbon", &["--force"]).expect_success();
    assert!(hub.list_objects("Cluster", "").is_empty());

    let directory = create_temp_directory("kubeconfigs");
    let wrong_token_kubeconfig = std::fs::read_to_string(get_eu_member().get_kubeconfig_path())
        .unwrap()
        .replace(&get_eu_member().cluster.read_token().unwrap(), "s3cret");
    for (path, cause) in [
        (
            directory.join("absent").to_str().unwrap().to_owned(),
            "absent",
        ),
        (write_file(&directory, "broken", "clusters: [\n"), "broken"),
        (
            write_file(
                &directory,
                "indented",
                "users:\n- user:\n    token: s3cret\n   name: a\n",
            ),
            "line 4",
        ),
        (write_file(&directory, "empty", ""), "context"),
        (
            write_file(&directory, "wrong-token", &wrong_token_kubeconfig),
            "Unauthorized",
        ),
        (kubeconfig.clone(), &member.format_url()),
    ] {
        let error = hub
            .run_pennant(&["join", "x", "--cluster-kubeconfig", &path])
            .expect_failure();
        assert!(
            error.contains(cause) && !error.contains("s3cret"),
            "{error}"
        );
    }
    assert_eq!(hub.run_pennant(&["join", "x"]).exit_code, 2);
    assert_contains_all(
        &get_eu_member()
            .run_pennant(&["join", "x", "--cluster-kubeconfig", &kubeconfig])
            .expect_failure(),
        &["not a hub"],
    );
    assert!(hub.list_objects("Cluster", "").is_empty());
}

#[test]
fn join_with_access_scope_restricts_hub_and_renews_token() {
    let hub =
        TestHub::start_on_server(TestServer::start_hub(), &["--cluster-failure-threshold=1s"]);
    let member = TestServer::start_member("lisbon");
    let kubeconfig = member.get_kubeconfig_path();
    let join = |flags: &[&str]| {
        hub.run_pennant(
            &[
                &["join", "lisbon", "--cluster-kubeconfig", &kubeconfig],
                flags,
            ]
            .concat(),
        )
    };
    let is_allowed = |arguments: &str| {
        let account = "--as=system:serviceaccount:karmada-cluster:karmada-lisbon";
        member
            .run_kubectl(
                &["auth", "can-i", account]
                    .into_iter()
                    .chain(arguments.split(' '))
                    .collect::<Vec<_>>(),
            )
            .exit_code
            == 0
    };
    let wait_for_state = |namespace: &str, binding: &str, state: &str| {
        let has_state = |binding: &Value| binding["status"]["clusters"][0]["state"] == state;
        hub.wait_for_object("ResourceBinding", namespace, binding, has_state)["status"]["clusters"]
            [0]["message"]
            .to_string()
    };
    let joined = join(&[
        "--namespaces=shop,blog",
        "--kinds=deploy,cm",
        "--labels=region=eu",
        "--token-ttl=3h",
    ])
    .expect_success();
    assert_contains_all(
        &joined,
        &["permissions on configmaps, deployments.apps in blog, shop"],
    );
    for namespace in ["shop", "blog", "bank"] {
        hub.build_pennant_command()
            .args(["apply", "-f", "-"])
            .run_with_input(load_quickstart(namespace))
            .expect_success();
    }
    for namespace in ["shop", "blog"] {
        member.wait_for_object("Deployment", namespace, "web", |web| {
            web["spec"]["replicas"] == 5
        });
        member.patch_object(
            "ConfigMap",
            namespace,
            member
                .wait_for_object("ConfigMap", namespace, "settings", |_| true)
                .name(),
            json!({"data": {"CURRENCY": "drift"}}),
        );
        member.wait_for_object("ConfigMap", namespace, "settings", |member_object| {
            member_object["data"]["CURRENCY"] == "EUR"
        });
    }
    assert_contains_all(
        &wait_for_state("shop", "web-service", "Failed"),
        &["forbidden"],
    );
    assert_contains_all(
        &wait_for_state("bank", "web-deployment", "Failed"),
        &["forbidden"],
    );
    assert!(member.get_object("Namespace", "", "bank").is_none());
    for arguments in [
        "get secrets -n shop",
        "list configmaps -A",
        "patch namespace/shop -n shop",
        "create rolebindings -n shop",
    ] {
        assert!(!is_allowed(arguments), "{arguments}");
    }
    assert_row(
        &hub.run_pennant(&["get", "deploy", "-A", "-C", "lisbon"])
            .expect_success(),
        "lisbon blog web",
    );
    assert_eq!(hub.run_pennant(&["prune", "--yes"]).expect_success(), "");
    let doctor_output = hub.run_pennant(&["doctor"]);
    assert_contains_all(
        &doctor_output.stdout,
        &[
            "error: member lisbon: ",
            "is not applied",
            "wider --namespaces or --kinds",
        ],
    );
    doctor_output.expect_failure();

    // The hub renews the token when it is due, using only the restricted permissions.
    let read_credential = || {
        hub.get_object("Secret", "karmada-cluster", "lisbon")
            .unwrap()
    };
    let first_secret = read_credential();
    let hours_until = |time: Option<jiff::Timestamp>| {
        (jiff::Timestamp::now()
            .duration_until(time.unwrap())
            .as_mins()
            + 30)
            / 60
    };
    assert_eq!(
        (
            hours_until(token::get_renewal_time(&first_secret)),
            hours_until(token::get_expiration_time(&first_secret))
        ),
        (1, 3)
    );
    hub.run_pennant(&[
        "annotate",
        "secret",
        "lisbon",
        "-n",
        "karmada-cluster",
        "--overwrite",
        "pennant.dev/renew-after=2020-01-01T00:00:00Z",
    ])
    .expect_success();
    let second_secret = hub.wait_for_object("Secret", "karmada-cluster", "lisbon", |secret| {
        secret["data"]["token"] != first_secret["data"]["token"]
    });
    assert_eq!(
        (
            hours_until(token::get_renewal_time(&second_secret)),
            &second_secret["data"]["caBundle"]
        ),
        (1, &first_secret["data"]["caBundle"])
    );
    hub.delete_object("Deployment", "blog", "web");
    member.wait_for_deletion("Deployment", "blog", "web");

    // Joining again after a revocation keeps the access scope, the token lifetime and the
    // workloads.
    let web = member.get_object("Deployment", "shop", "web").unwrap();
    member.delete_object(
        "Secret",
        "karmada-cluster",
        &token::TokenRequestConfig::from_credential(&second_secret)
            .unwrap()
            .bound_secret_name,
    );
    hub.wait_until_not_ready("lisbon");
    assert_contains_all(
        &hub.run_pennant(&["doctor"]).stdout,
        &["rejected the hub's credential", "pennant join lisbon"],
    );
    assert_contains_all(
        &join(&[]).expect_success(),
        &["permissions on configmaps, deployments.apps in blog, shop"],
    );
    assert_eq!(
        hours_until(token::get_expiration_time(&read_credential())),
        3
    );
    hub.wait_until_ready("lisbon");
    assert_eq!(member.get_object("Deployment", "shop", "web").unwrap(), web);

    assert_contains_all(
        &join(&["--reset-limits", "--namespaces=shop"]).expect_success(),
        &["permissions on every kind in shop;"],
    );
    member.wait_for_object("Service", "shop", "web", |_| true);
    assert!(
        !is_allowed("get configmaps -n blog")
            && !is_allowed("patch namespace/shop -n shop")
            && !is_allowed("escalate roles -n shop")
    );
    join(&["--reset-limits", "--kinds=deployments"]).expect_success();
    member.wait_for_object("Deployment", "bank", "web", |_| true);
    assert!(!is_allowed("get services -n shop") && !is_allowed("delete namespaces"));
    hub.run_pennant(&["unjoin", "lisbon", "--cluster-kubeconfig", &kubeconfig])
        .expect_success();
    let roles = ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"]
        .map(|kind| member.list_objects(kind, ""))
        .concat();
    assert!(roles.iter().all(|role| !role.name().contains("lisbon")));
}

#[test]
fn join_checks_the_hubs_connection_and_undoes_a_failure() {
    let hub = TestHub::start_without_members();
    let member = get_eu_member();
    let directory = create_temp_directory("endpoints");
    let name = generate_unique_name("porto");
    let role_name = format!("karmada-controller-manager:karmada-{name}");
    let join = |kubeconfig: &str, flags: &[&str]| {
        // A namespace of its own, since the member is shared.
        let arguments = [
            "join",
            &name,
            "--cluster-namespace",
            &name,
            "--cluster-kubeconfig",
            kubeconfig,
        ];
        hub.run_pennant(&[&arguments, flags].concat())
    };
    let original = member.get_kubeconfig_path();
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(&original).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();

    let hub_ca = write_file(
        &directory,
        "ca.crt",
        &hub.cluster.read_ca_certificate().unwrap(),
    );
    for flags in [
        ["--cluster-tls-server-name", "other.example"],
        ["--cluster-ca-file", &hub_ca],
    ] {
        let error = join(&original, &[flags[0], flags[1], "--dry-run"]).expect_failure();
        assert_contains_all(&error, &["as the hub would", "certificate"]);
    }
    // The hub's API server stands in for a proxy that rejects the member's tokens.
    member.apply_objects(
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: default}}",
    );
    let flags = [
        "--dry-run",
        "--cluster-ca-file",
        &hub_ca,
        "--cluster-api-endpoint",
        &hub.format_url(),
    ];
    assert_contains_all(
        &join(&original, &flags).expect_failure(),
        &["rejects the ServiceAccount tokens"],
    );

    // An immutable Secret makes the last steps of a join fail.
    let blocker = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": "karmada-cluster"},
        "immutable": true,
    });
    hub.apply_objects(&blocker);
    assert_contains_all(
        &join(&original, &[]).expect_failure(),
        &["immutable", "were undone"],
    );
    for kind in ["ClusterRole", "ClusterRoleBinding"] {
        assert!(member.get_object(kind, "", &role_name).is_none());
    }
    assert!(
        ["ServiceAccount", "Secret"]
            .iter()
            .all(|kind| member.list_objects(kind, &name).is_empty())
    );
    hub.delete_object("Secret", "karmada-cluster", &name);

    // The hub stores the Cluster, and its response is lost.
    let hub_proxy = HttpFaultProxy::from_server(&hub);
    hub_proxy.set_fault_mode(FaultMode::DropClusterWriteResponses);
    let lossy_kubeconfig = hub.write_kubeconfig_for_url(&hub_proxy.format_url());
    let join_without_response = || {
        let fault_count = hub_proxy.get_fault_count();
        let error = join(&original, &["--kubeconfig", &lossy_kubeconfig]).expect_failure();
        assert_contains_all(&error, &["cannot store Cluster", "were undone"]);
        assert!(hub_proxy.get_fault_count() > fault_count);
    };
    join_without_response();
    assert!(hub.get_object("Cluster", "", &name).is_none());
    assert!(hub.get_object("Secret", "karmada-cluster", &name).is_none());

    // The hub's API server also stands in for a management cluster of Cluster API.
    let store_capi_secret = |kubeconfig: &Value| {
        hub.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "cluster.x-k8s.io/secret",
            "metadata": {"name": "porto-kubeconfig", "namespace": "default"},
            "stringData": {"value": kubeconfig.to_string()},
        }));
    };
    let proxy = TcpFaultProxy::from_server(member);
    let flags = [
        "--from-cluster-api=default/porto",
        "--kinds=cm",
        "--cluster-api-endpoint",
        &proxy.format_url(),
    ];
    let mut with_plugin = kubeconfig.clone();
    with_plugin["users"][0]["user"] = json!({"exec": {"command": "false"}});
    store_capi_secret(&with_plugin);
    assert_contains_all(
        &join(&hub.get_kubeconfig_path(), &flags).expect_failure(),
        &["has the field exec"],
    );
    store_capi_secret(&kubeconfig);
    join(&hub.get_kubeconfig_path(), &flags).expect_success();
    hub.wait_until_ready(&name);
    let cluster = hub.get_object("Cluster", "", &name).unwrap();
    assert_eq!(cluster["spec"]["tlsServerName"], "localhost");
    assert_eq!(cluster["spec"]["apiEndpoint"], proxy.format_url());

    join_without_response();
    assert_eq!(
        hub.get_object("Cluster", "", &name).unwrap()["spec"],
        cluster["spec"]
    );

    // A failed rotation restores the limits that it had lifted.
    let get_rules = || member.get_object("ClusterRole", "", &role_name).unwrap()["rules"].take();
    let rules = get_rules();
    hub.patch_object(
        "Secret",
        "karmada-cluster",
        &name,
        json!({"immutable": true}),
    );
    assert_contains_all(
        &join(&original, &["--reset-limits"]).expect_failure(),
        &["were undone"],
    );
    assert_eq!(get_rules(), rules);

    assert_eq!(member.list_objects("Secret", &name).len(), 1);
    assert_contains_all(
        &hub.run_pennant(&["unjoin", &name]).stderr,
        &["token is revoked"],
    );
    assert!(member.list_objects("Secret", &name).is_empty());
}
