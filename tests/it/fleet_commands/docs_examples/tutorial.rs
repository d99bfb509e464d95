//! Follows the tutorial from start to end.

use super::{DocsFixture, extract_manifests};
use crate::fleet_commands::{assert_contains_all, write_file};

const PAGE: &str = "tutorial";

pub(super) fn run_tutorial_examples(fixture: &DocsFixture) {
    let run_example = |command| fixture.run_example(PAGE, command).expect_success();
    let list_images = |member| {
        let arguments = ["get", "deploy", "-n", "shop", "-C", member, "-o", "wide"];
        fixture.fleet.run_pennant(&arguments).expect_success()
    };
    run_example("pennant up");
    run_example("pennant examples quickstart > shop.yaml");
    run_example("pennant apply -f shop.yaml");
    run_example("pennant wait -f shop.yaml");
    fixture.assert_output_contains(
        PAGE,
        "pennant get deploy -n shop --operation-scope all",
        "5/5",
    );
    fixture.assert_output_contains(
        PAGE,
        "pennant explain deploy/web -n shop --cluster member1",
        "eu-capacity, rule 0: 5",
    );

    write_file(&fixture.directory, "waves.yaml", &extract_manifests(PAGE));
    run_example("pennant apply -f waves.yaml");
    fixture.assert_output_contains(
        PAGE,
        "pennant rollout status web -n shop -w",
        "revision 1 Complete",
    );

    run_example("sed -i s/web:1.0/web:1.1/ shop.yaml");
    fixture.assert_diff_contains(PAGE, "pennant diff -f shop.yaml", "1. canary: member3");
    run_example("pennant apply -f shop.yaml");
    fixture.wait_for_output(
        PAGE,
        "pennant rollout status web -n shop",
        "AwaitingApproval",
    );
    assert_contains_all(&list_images("member3"), &["web:1.1"]);
    assert_contains_all(&list_images("member1"), &["web:1.0"]);
    run_example("pennant rollout approve web -n shop");
    fixture.assert_output_contains(
        PAGE,
        "pennant rollout status web -n shop -w",
        "revision 2 Complete",
    );
    assert_contains_all(&list_images("member1"), &["web:1.1"]);

    fixture.assert_output_contains(
        PAGE,
        "pennant delete -f shop.yaml -f waves.yaml",
        "namespace/shop deleted",
    );
    fixture.wait_for_namespace_deletion("shop");
}
