#!/bin/bash
# environment.sh STEP... -- COMMAND...: starts a command with the variables that an image's scripts
# set, as `apptainer exec` does. A step is `read FILE` or `set NAME=VALUE`.
#
# It runs in the guest, and uses no program of the root's. Its own names have a prefix, so that it
# changes no variable of the job's.

teesched_steps=()
while [[ $1 != -- ]]; do
    teesched_steps+=("$1")
    shift
done
shift

# Records share a pipe with the scripts' error stream, so that they keep their order.
teesched_tell() { builtin printf '\0%s\0' "$1" >&"$teesched_pipe"; }

# A file that ends in a false test has not failed. By then BASH_COMMAND names `source` again, so a
# DEBUG trap keeps the last other command.
teesched_last=
# A record parts what each command says. A `return` fails for the reason that came before it.
teesched_next() {
    case $1 in
    'source '* | '. '* | "$teesched_last") return 0 ;;
    return* | '\return'* | false) ;;
    *) teesched_tell next ;;
    esac
    teesched_last=$1
}
teesched_failed() {
    case $1 in
    '['* | 'test '* | '(('*) ;;
    *) teesched_tell failed ;;
    esac
}

teesched_complete_path() {
    local folder IFS=:
    for folder in ${teesched_steps[0]#set PATH=}; do
        [[ :${PATH-}: == *:$folder:* ]] || export PATH=${PATH:+$PATH:}$folder
    done
}

teesched_stop() {
    printf 'teesched: the job was not started, because %s in its root %s; mend that script\n' \
        "$teesched_file" "$1" >&2
    exit 127
}

# Passes on what the scripts said, less two complaints that only this shell would make.
teesched_relay() {
    teesched_said=
    [[ $1 ]] || return 0
    while IFS= read -r teesched_line; do
        case $teesched_line in
        *'warning: setlocale: '* | *UID': readonly variable') ;;
        *) teesched_said+=$teesched_line$'\n' ;;
        esac
    done <<<"${1%$'\n'}"
    printf %s "$teesched_said" >&2
}

# A script has failed if the shell complains of it, or if a command in it complains and fails.
# Apptainer would go on, and the job might then run another version of its programs.
teesched_complaint=': line [0-9]+: '
teesched_variables=() teesched_record=
exec 3>&1
while [[ $teesched_record != done* ]]; do
    IFS= read -r -d '' teesched_text
    teesched_relay "$teesched_text"
    [[ $teesched_said =~ $teesched_complaint ]] && teesched_stop failed
    IFS= read -r -d '' teesched_record || teesched_stop 'ended the shell'
    case $teesched_record in
    failed) [[ $teesched_said ]] && teesched_stop failed ;;
    read*) teesched_file=${teesched_record#read } ;;
    set*) teesched_variables+=("${teesched_record#set }") ;;
    esac
done < <(
    # This is not a function, in which the `declare` of a script would be local.
    exec {teesched_pipe}>&1 2>&1 >&3 3>&-
    # As under Apptainer, the scripts see only HOME and PWD of the job, and can set no trap.
    mapfile -t teesched_names < <(compgen -e)
    for teesched_name in "${teesched_names[@]}"; do
        [[ $teesched_name == HOME || $teesched_name == PWD ]] || unset "$teesched_name" 2>/dev/null
    done
    set -ET --
    shopt -s expand_aliases
    trap 'teesched_next "$BASH_COMMAND"' DEBUG
    trap 'teesched_failed "$teesched_last"' ERR
    # shellcheck disable=SC2317
    trap() { :; }
    for teesched_step in "${teesched_steps[@]}"; do
        teesched_object=${teesched_step#* }
        if [[ $teesched_step == set* ]]; then
            { unset "${teesched_object%%=*}"; export "${teesched_object?}"; } 2>/dev/null || :
        else
            teesched_tell "$teesched_step"
            # shellcheck source=/dev/null
            source "$teesched_object"
            [[ $teesched_object != */10-docker*.sh ]] || teesched_complete_path
        fi
    done
    builtin mapfile -t teesched_names < <(builtin compgen -e)
    for teesched_name in "${teesched_names[@]}"; do
        teesched_tell "set $teesched_name=${!teesched_name-}"
    done
    teesched_tell "done $(builtin umask)"
)
wait $!
exec 3>&-

umask "${teesched_record#done }"
for teesched_entry in "${teesched_variables[@]}"; do
    case $teesched_entry in
    PWD=* | OLDPWD=*) ;;
    *) unset "${teesched_entry%%=*}" && export "${teesched_entry?}" ;;
    esac
done 2>/dev/null
exec "$@"
