//! Completions, in the shells themselves.

use std::process::Command;

use crate::harness::*;

/// Runs `script` in a folder that has the shell's completions in `_rackem`.
fn run(shell: &str, flags: &[&str], script: &str) -> Vec<String> {
    let place = Cluster::unstarted("");
    place.write("_rackem", &place.rackem(&format!("completions {shell}")).ok());
    let mut command = Command::new(shell);
    command.args(flags).args(["-c", script]).current_dir(place.path("")).env("HOME", place.path(""));
    Ran::of(&mut command).ok().lines().map(|line| line.split('\t').next().unwrap().trim().into()).collect()
}

#[test]
#[ignore = "needs bash"]
fn bash_completes_commands_flags_and_values() {
    let script = r#"
        source ./_rackem
        read -r _ _ function _ < <(complete -p rackem | grep -o 'complete .*' | sed 's/ -o [a-z]*//g')
        try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); $function rackem "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}"; }
        try rackem doc
        try rackem cluster join
        try rackem node-daemon --pro
        try rackem submit -N 4 --seg
        try rackem completions ''
        try rackem su"#;
    let expected = ["doctor", "join-token", "--probe", "--segment", "-h --help bash zsh fish", "submit"];
    assert_eq!(run("bash", &["--norc"], script), expected);
}

#[test]
#[ignore = "needs fish and zsh"]
fn fish_and_zsh_complete_too() {
    let script = "source ./_rackem; complete -C 'rackem cluster join'; complete -C 'rackem submit --seg'";
    assert_eq!(run("fish", &["--no-config"], script), ["join-token", "--segment"]);
    // zsh completes only on a terminal.
    let script = r#"
        zmodload zsh/zpty
        zpty inner zsh -f -i
        zpty -w inner 'fpath=($PWD $fpath); autoload compinit; compinit -u -D; rackem() { echo "<$*>" >typed; exit }'
        zpty -w inner $'rackem clu\tjoin\t--tt\t1h'
        zpty -r inner >/dev/null
        cat typed"#;
    let typed = run("zsh", &["-f"], script);
    assert!(typed == ["<cluster join-token --ttl=1h>"], "{typed:?}");
}
