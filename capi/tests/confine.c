/* Starts a program as a hardened systemd unit would: confine @system-service,~@resources PROGRAM... */

#include "check.h"
#include "confine.h"

int main(int count, char **arguments) {
    CHECK(count > 2);
    confine(arguments[1]);
    CHECK(!execvp(arguments[2], arguments + 2));
}
