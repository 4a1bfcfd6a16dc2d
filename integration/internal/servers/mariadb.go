package servers

import (
	"os"
	"slices"
)

// MariaDB starts a MariaDB with default durability and a database named test.
// The args are mariadbd's. URL is a DSN for go-sql-driver/mysql.
func MariaDB(args ...string) (*Server, error) {
	return launch("mariadb", func(s *Server) error {
		mariadbd, err := find("mariadbd", "mariadb-server")
		if err != nil {
			return err
		}
		install, err := find("mariadb-install-db", "mariadb-server")
		if err != nil {
			return err
		}
		// At start-up MariaDB deletes the temporary tables it finds in tmpdir,
		// whichever server they belong to.
		common := []string{"--no-defaults", "--datadir=" + s.path("data"), "--tmpdir=" + s.dir, "--skip-name-resolve"}
		if os.Geteuid() == 0 {
			common = append(common, "--user=root")
		}
		s.URL = "root@tcp(" + s.Addr + ")/test"
		s.argv = slices.Concat([]string{mariadbd}, common, []string{"--bind-address=" + loopback, "--port=" + s.port,
			"--socket=" + s.path("socket"), "--character-set-server=utf8mb4"}, args)
		// The greeting, sent only after recovery, ends with the login method.
		s.ready = func() error { return s.expect("", "_password\x00") }
		return s.run(slices.Concat([]string{install}, common,
			[]string{"--auth-root-authentication-method=normal", "--debug-no-sync"})...)
	})
}
