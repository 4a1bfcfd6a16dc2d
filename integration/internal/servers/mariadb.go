package servers

import (
	"os"
	"slices"
)

// MariaDB starts a MariaDB with default durability and a database named test.
// The args are mariadbd's. URL is a DSN for go-sql-driver/mysql. If
// SERVERS_MYSQL_BIN is set, it starts that MySQL instead.
func MariaDB(args ...string) (*Server, error) {
	if IsMySQL() {
		return mySQL(args)
	}
	return launch("mariadb", func(s *Server) error {
		mariadbd, err := find("mariadbd", "mariadb-server")
		if err != nil {
			return err
		}
		install, err := find("mariadb-install-db", "mariadb-server")
		if err != nil {
			return err
		}
		common := s.setUpMySQL(mariadbd, args)
		return s.run(slices.Concat([]string{install}, common,
			[]string{"--auth-root-authentication-method=normal", "--debug-no-sync"})...)
	})
}

// IsMySQL reports whether [MariaDB] starts Oracle's MySQL.
func IsMySQL() bool { return os.Getenv(mySQLBin) != "" }

func mySQL(args []string) (*Server, error) {
	return launch("mysql", func(s *Server) error {
		mysqld, err := choose(mySQLBin, "", "mysqld")
		if err != nil {
			return err
		}
		// The X protocol would listen on a fixed port of every interface.
		common := s.setUpMySQL(mysqld, append([]string{"--mysqlx=OFF"}, args...))
		const root = "root@'" + loopback + "'"
		const script = "CREATE DATABASE test;\nCREATE USER " + root + ";\nGRANT ALL ON *.* TO " + root + " WITH GRANT OPTION;\n"
		if err := s.write("init.sql", script); err != nil {
			return err
		}
		return s.run(slices.Concat([]string{mysqld}, common, []string{"--initialize-insecure", "--init-file=" + s.path("init.sql")})...)
	})
}

// setUpMySQL returns the arguments that the server shares with its installer.
func (s *Server) setUpMySQL(program string, args []string) (common []string) {
	// At start-up MariaDB deletes the temporary tables it finds in tmpdir,
	// whichever server they belong to.
	common = []string{"--no-defaults", "--datadir=" + s.path("data"), "--tmpdir=" + s.dir, "--skip-name-resolve"}
	if os.Geteuid() == 0 {
		common = append(common, "--user=root")
	}
	s.URL = "root@tcp(" + s.Addr + ")/test"
	s.argv = slices.Concat([]string{program}, common, []string{"--bind-address=" + loopback, "--port=" + s.port,
		"--socket=" + s.path("socket"), "--character-set-server=utf8mb4"}, args)
	// The greeting, sent only after recovery, ends with the login method.
	s.ready = func() error { return s.expect("", "_password\x00") }
	return common
}
