"""The least that a process for each trial and a durable report can cost, on two slots."""

import os
import select
import socket
import sqlite3
import time


def run(folder, count, train):
    began = time.perf_counter()
    database = sqlite3.connect(f"{folder}/floor.db")
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE r (x)")
    running, left = {}, count
    while running or left:
        while left and len(running) < 2:
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                train(lambda line=theirs: line.send(b"result") and line.recv(1))
                os._exit(0)
            theirs.close()
            running[ours], left = pid, left - 1
        for line in select.select(running, [], [])[0]:
            if result := line.recv(100):
                database.execute("INSERT INTO r VALUES (?)", (result,))
                database.commit()
                line.send(b".")
            else:
                assert os.waitpid(running.pop(line), 0)[1] == 0
                line.close()
    return {"seconds": time.perf_counter() - began}
